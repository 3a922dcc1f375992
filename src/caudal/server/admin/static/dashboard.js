// Keeps each panel fresh. They poll apart, so that a long scan holds up no other.

import { api } from "./api.js";
import { openCaller, refreshCaller, usePolicy } from "./caller.js";
import { chart } from "./chart.js";
import { byId, cell, duration, element, fill, gauge, moment, subjectLabel, tag, terms } from "./view.js";

const failures = new Map();
let degraded = false;

async function showTraffic() {
  const [policy, history] = await Promise.all([api("policy"), api("traffic")]);
  usePolicy(policy);
  degraded = history.degraded;
  byId("namespace").textContent = policy.namespace;
  const limits = Object.entries(policy.limits).filter(([name]) => Object.hasOwn(history.limits, name));
  const seconds = Number(byId("span").value);
  byId("charts").replaceChildren(...limits.map(([name, rule]) => chart(name, rule, history, seconds)));
}

async function showHeavyCallers() {
  const rows = (await api("heavy-callers?top=10")).map((use) => {
    const value = JSON.stringify([use.limit, use.subject]);
    const onclick = () => openCaller(use.subject, use.limit);
    return [
      cell("", element("button", { className: "link", value, onclick }, subjectLabel(use.subject))),
      cell("", use.limit, use.shadow && tag("shadow"), use.banned && tag("banned", "bad")),
      cell("", gauge(use)),
      cell("number", use.reset_after === null ? "–" : duration(use.reset_after)),
    ];
  });
  fill(byId("heavy"), rows);
}

async function showChanges() {
  const rows = (await api("changes?top=10")).map((change) => [
    cell("muted", moment(change.at)),
    cell("", subjectLabel(change.subject)),
    cell("", `${change.action} ${change.limit ?? ""}`),
    cell("muted", terms(change.action, change.old)),
    cell("", terms(change.action, change.new)),
    cell("muted", change.origin),
  ]);
  fill(byId("changes"), rows);
}

async function refresh(panel) {
  await panel().then(
    () => failures.delete(panel),
    (error) => failures.set(panel, error.message),
  );
  const [trouble] = degraded ? ["Degraded: deciding without the store"] : failures.values();
  const health = { textContent: trouble ?? "Store healthy", className: trouble ? "tag bad" : "tag good" };
  if (byId("health").textContent !== health.textContent) Object.assign(byId("health"), health);
}

async function poll(panel, seconds) {
  await refresh(panel);
  for (;;) {
    await new Promise((resume) => setTimeout(resume, seconds * 1000));
    if (byId("live").checked && !document.hidden) await refresh(panel);
  }
}

byId("span").addEventListener("change", () => refresh(showTraffic));
document.addEventListener("changed", () => [refreshCaller, showHeavyCallers, showChanges].forEach(refresh));
poll(showTraffic, 2);
poll(refreshCaller, 2);
poll(showHeavyCallers, 3);
poll(showChanges, 15);
