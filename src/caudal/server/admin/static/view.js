// The pieces that the page is built from. Strings only ever become text nodes, so no caller's id is markup.

export const byId = (id) => document.getElementById(id);
export const number = (value) => value.toLocaleString("en");

export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter(Boolean));
  return node;
}

export const cell = (className, ...children) => element("td", { className }, ...children);
export const tag = (text, tone = "") => element("span", { className: `tag ${tone}` }, text);

/** Replace a table's rows, and keep the keyboard's place among their buttons. */
export function fill(body, rows) {
  const focused = body.contains(document.activeElement) ? document.activeElement.value : null;
  const columns = body.parentElement.tHead.rows[0].cells.length;
  const empty = [element("td", { className: "empty", colSpan: columns }, body.dataset.empty)];
  body.replaceChildren(...(rows.length ? rows : [empty]).map((cells) => element("tr", {}, ...cells)));
  if (focused) {
    const buttons = [...body.querySelectorAll("button")];
    (buttons.find((button) => button.value === focused) ?? buttons[0])?.focus({ preventScroll: true });
  }
}

export function subjectLabel(subject) {
  const parts = Object.entries(subject).flatMap(([dimension, value]) => [
    element("span", { className: "muted" }, dimension),
    " ",
    element("bdi", {}, value),
    " ",
  ]);
  return element("span", { className: "subject" }, ...(parts.length ? parts : ["everyone"]));
}

export function gauge({ used, ceiling }) {
  const share = ceiling ? used / ceiling : 1;
  const bar = element("span", { className: share >= 1 ? "bad" : share >= 0.8 ? "warn" : "" });
  bar.style.width = `${Math.min(share, 1) * 100}%`;
  const track = element("span", { className: "track" }, bar);
  return element("span", { className: "gauge" }, track, element("span", {}, `${number(used)} / ${number(ceiling)}`));
}

export function duration(seconds) {
  const [unit, length] = [["d", 86400], ["h", 3600], ["min", 60]].find(([, s]) => seconds >= 2 * s) ?? ["s", 1];
  return `${Math.round(seconds / length)} ${unit}`;
}

export const timeOfDay = (seconds) => new Date(seconds * 1000).toLocaleTimeString([], { hourCycle: "h23" });

export function moment(seconds) {
  const style = { dateStyle: "medium", timeStyle: "short", hourCycle: "h23" };
  return new Date(seconds * 1000).toLocaleString([], style);
}

/** The old or new side of a change, in words. */
export function terms(action, value) {
  if (action === "import") return Object.entries(value ?? {}).map(([kind, count]) => `${count} ${kind}`).join(", ");
  if (value === null) return { plan: "no plan", ban: "not banned", unban: "not banned" }[action] ?? "no grant";
  if (action === "plan") return value;
  if (action === "reset") return `${number(value.used)} used`;
  if (action === "cancel") return `${value.job} ${value.state}`;
  const deadlines = Object.entries(value.within ?? {}).map(([phase, length]) => `${phase} within ${length}`);
  const held = action.endsWith("ban") ? ["banned"] : [value.ceiling?.toLocaleString("en"), ...deadlines];
  return held.filter(Boolean).join(", ") + (value.expires_at ? ` until ${moment(value.expires_at)}` : "");
}
