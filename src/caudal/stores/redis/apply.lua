-- Applies batches as caudal/engine/steps.py lays down, with the arithmetic of caudal/engine/meters.py.
-- tests/redis/test_model.py holds the two equal, and script.py says what KEYS and ARGV hold.
-- It also fills in the constants, which start with a dollar sign, from the engine's own.
--
-- Numbers are doubles, exact to 2^53. They are never turned into text by `..`, which keeps 14 digits.

local call, floor, fmod, max, min = redis.call, math.floor, math.fmod, math.max, math.min

local now = tonumber(ARGV[1])
if not now then
  local time = call('TIME')
  now = time[1] * 1000000 + time[2]
end

-- Arithmetic

local function divmod(a, b)
  local rest = fmod(a, b)
  return (a - rest) / b, rest
end

-- divmod(a * b + extra, divisor), exact even where the product is not.
local function mul_divmod(a, b, extra, divisor)
  if a * b + extra < 2 ^ 53 then return divmod(a * b + extra, divisor) end
  local bits = min(a, b)
  local whole, rest = divmod(extra, divisor)
  local term_whole, term_rest = divmod(max(a, b), divisor)
  while bits > 0 do
    if bits % 2 == 1 then
      whole, rest = whole + term_whole, rest + term_rest
      if rest >= divisor then whole, rest = whole + 1, rest - divisor end
    end
    bits, term_whole, term_rest = floor(bits / 2), term_whole * 2, term_rest * 2
    if term_rest >= divisor then term_whole, term_rest = term_whole + 1, term_rest - divisor end
  end
  return whole, rest
end

local function mul_div_up(a, b, extra, divisor)
  local whole, rest = mul_divmod(a, b, extra, divisor)
  return rest > 0 and whole + 1 or whole
end

-- Months count from January of year 0. Years are taken to start in March, so that leap days come last.
local function month_start(month)
  local year, since_march = divmod(month - 2, 12)
  local leap_days = floor(year / 4) - floor(year / 100) + floor(year / 400)
  return (year * 365 + leap_days + floor((153 * since_march + 2) / 5) - 719468) * $DAY_US
end

local function window_around(meter, at)
  if meter.months > 0 then
    local month = 1970 * 12 + floor(at / $DAY_US / 30.436875) + 1 -- never too early
    while month_start(month) > at do month = month - 1 end
    month = month - month % meter.months
    return month_start(month), month_start(month + meter.months)
  end
  local start = at - (at - meter.offset) % meter.length
  return start, start + meter.length
end

-- Meters. A state is {stamp, keep, used, other, refused}.

local function changed(used, change)
  return max(0, min(used + change, $MAX_USED))
end

local function window_length(meter, ends)
  return ends - window_around(meter, ends - 1)
end

local function bucket_state(meter, stamp, used, part)
  if used <= 0 then return { stamp, 0, 0, 0, 0 } end
  local keep = meter.refill > 0 and mul_div_up(used - 1, meter.length, meter.length - part, meter.refill)
  return { stamp, min(keep or $MAX_AMOUNT, $MAX_AMOUNT), used, part, 0 }
end

local function current(meter, state)
  if meter.kind == $BUCKET then
    if not state or now >= state[1] + state[2] then return { now, 0, 0, 0, 0 } end
    local tokens, part = mul_divmod(max(0, now - state[1]), meter.refill, state[4], meter.length)
    return bucket_state(meter, max(state[1], now), state[3] - tokens, part)
  end
  if state and now < state[1] then return state end
  local start, ends = window_around(meter, now)
  local follows = state and state[1] == start
  if meter.kind == $FIXED then return { ends, 0, follows and state[4] or 0, 0, 0 } end
  return { ends, meter.length, 0, follows and state[3] or 0, 0 }
end

local function correct(meter, state, change, charged)
  if meter.kind == $FIXED then
    if state[1] ~= charged[1] then return state end
    return { state[1], state[2], changed(state[3], change), state[4], state[5] }
  end
  local stamp, keep, used, other = unpack(current(meter, state))
  if meter.kind == $BUCKET then
    return bucket_state(meter, stamp, changed(used, max(change, -current(meter, charged)[3])), other)
  elseif stamp == charged[1] then
    return { stamp, keep, changed(used, change), other, 0 }
  elseif stamp - window_length(meter, stamp) == charged[1] then
    return { stamp, keep, used, changed(other, change), 0 }
  end
  return state
end

local function take(charge, state)
  local amount = charge.amount
  if charge.kind == $REPLACEMENT then return amount, charge.state end
  if charge.charged then
    if not state and amount > 0 then state = current(charge, nil) end
    return amount, state and correct(charge, state, amount, charge.charged)
  end
  local stamp, keep, used, other, refused = unpack(current(charge, state))
  local room = charge.ceiling - used
  if charge.kind == $BUCKET then return room, bucket_state(charge, stamp, used + amount, other) end
  if charge.kind == $SLIDING and other > 0 then
    local length = window_length(charge, stamp)
    room = room - mul_div_up(other, min(stamp - now, length), 0, length)
  end
  return room, { stamp, keep, used + amount, other, refused }
end

local function refuse(charge, state)
  local amount, ceiling = charge.amount, charge.ceiling
  if not charge.penalize or amount > ceiling then return state end
  local ends, keep, used, owed, refused = unpack(current(charge, state))
  if refused == 0 then return { ends, keep, used, owed, now } end
  if now < refused + $PENALTY_GRACE_US then return state end
  return { ends, charge.length, used, max(owed, min(owed + amount, ceiling)), refused }
end

-- Storage. Stamps say what has expired; a key's TTL only cleans up after them.

local stored = {}
for first = 1, #KEYS, 1000 do -- `unpack` has a limit
  local values = call('MGET', unpack(KEYS, first, min(first + 999, #KEYS)))
  for i = 1, #values do stored[KEYS[first + i - 1]] = values[i] end
end

local function ttl_ms(expires)
  return string.format('%d', (max(expires - now, 0) + $LINGER_US) / 1000 + 1)
end

local function put(key, value, expires)
  stored[key] = value
  if not value then
    call('DEL', key)
  elseif expires == $NEVER_US then
    call('SET', key, value)
  else
    call('SET', key, value, 'PX', ttl_ms(expires))
  end
end

-- Within a window the expiry stays, and keeping a TTL is cheaper than setting it. A test's clock needs a new one.
local function put_state(key, state)
  if not state then return put(key, nil) end
  local value, stamp, keep = struct.pack($STATE, unpack(state)), struct.unpack('<i8i8', stored[key] or $NO_STATE)
  if stamp ~= state[1] or keep ~= state[2] or ARGV[1] ~= '' then return put(key, value, state[1] + state[2]) end
  stored[key] = value
  call('SET', key, value, 'KEEPTTL')
end

local function live_record(key)
  local record = stored[key]
  return record and now < struct.unpack('<i8', record) and string.sub(record, 9)
end

local function lease_room(key, action, ceiling)
  if action ~= $ACQUIRE and action ~= $COUNT then return 0 end
  call('ZREMRANGEBYSCORE', key, '-inf', now)
  return ceiling - call('ZCARD', key)
end

local function apply_lease(key, action, holder, deadline, room)
  if action == $RELEASE then
    call('ZREM', key, holder)
  elseif (action == $ACQUIRE and room > 0) or (action == $RENEW and call('ZSCORE', key, holder)) then
    call('ZADD', key, deadline > 0 and deadline or now + $LEASE_US, holder)
    call('PEXPIRE', key, ttl_ms(call('ZRANGE', key, -1, -1, 'WITHSCORES')[2]))
  end
end

-- Batches

local reply, extras = { struct.pack('<i8', now) }, { false }

-- A batch's keys follow KEYS[key_at] and its values follow ARGV[value_at]. It reads all before it writes any.
local function apply(batch, key_at, value_at)
  local dry_run, checks, charges, leases, writes = unpack(batch)
  for i = 1, #checks do
    local has_value, ends = unpack(checks[i])
    if live_record(KEYS[key_at + i]) ~= (has_value and ARGV[value_at + i]) or now >= ends then
      local found = {}
      for j = 1, #checks do found[j] = live_record(KEYS[key_at + j]) end
      return found
    end
  end
  key_at, value_at = key_at + #checks, value_at + #checks

  local allowed, rooms, changes = true, { 0, 0, 0, 0 }, { false, false, false, false } -- sized, to save regrowing
  for i = 1, #charges do
    local charge, packed = charges[i], stored[KEYS[key_at + i]]
    assert(not packed or #packed == #$NO_STATE, 'a counter holds something else')
    local state = packed and { struct.unpack($STATE, packed) } or nil
    local room, after = take(charge, state)
    if room < charge.amount then
      allowed, after = allowed and charge.shadow, refuse(charge, state)
    end
    rooms[i], changes[i] = room, after ~= state and after
  end
  for i = 1, #leases do
    local action, ceiling, _, shadow = unpack(leases[i])
    local room = lease_room(KEYS[key_at + #charges + i], action, ceiling)
    if action == $ACQUIRE and room <= 0 then allowed = allowed and shadow end
    rooms[#charges + i] = room
  end

  local answer = allowed and $ALLOWED or $REFUSED
  for i = 1, #charges do
    local key, after = KEYS[key_at + i], changes[i] -- false if it is unchanged, nil if it is forgotten
    if after ~= false and not dry_run and (allowed or rooms[i] < charges[i].amount) then put_state(key, after) end
    answer = answer .. struct.pack('<i8', rooms[i]) .. (stored[key] or $NO_STATE)
  end
  key_at = key_at + #charges
  for i = 1, #leases do
    local action, _, ends = unpack(leases[i])
    local room = rooms[#charges + i]
    if allowed and not dry_run then apply_lease(KEYS[key_at + i], action, ARGV[value_at + i], ends, room) end
    answer = answer .. struct.pack('<i8', room)
  end
  key_at, value_at = key_at + #leases, value_at + #leases
  for i = 1, allowed and not dry_run and #writes or 0 do
    local has_value, ends = unpack(writes[i])
    put(KEYS[key_at + i], has_value and struct.pack('<i8', ends) .. ARGV[value_at + i], ends)
  end
  return answer
end

local parsed, key_at, value_at = {}, 0, 2
while ARGV[value_at] do
  local steps = ARGV[value_at]
  local batch = parsed[steps] or cmsgpack.unpack(steps) -- callers of the same limits send the same steps
  parsed[steps] = batch
  -- One damaged key must not fail the other callers who share this trip.
  local worked, answer = pcall(apply, batch, key_at, value_at)
  if not worked or type(answer) == 'table' then
    extras[#extras + 1], answer = answer.err or answer, $NOT_APPLIED
  end
  reply[#reply + 1] = answer
  local values = #batch[2] + #batch[4] + #batch[5]
  key_at, value_at = key_at + values + #batch[3], value_at + values + 1
end
extras[1] = table.concat(reply)
return extras[2] and extras or extras[1]
