// The "One caller" panel: look a subject up, and change its terms.

import { api } from "./api.js";
import { byId, cell, element, fill, gauge, subjectLabel, tag, terms } from "./view.js";

const FIELDS = {
  grant: ["limit", "ceiling", "duration"],
  revoke: ["limit"],
  reset: ["limit"],
  plan: ["plan"],
  ban: ["duration"],
  unban: [],
};

const form = byId("change");
let policy = null;
let subject = null;

// `client@ip` stands in for `client` when a caller has no credential.
const dimensionOf = (name) => name.replace(/@ip$/, "");

export function usePolicy(latest) {
  if (JSON.stringify(latest) === JSON.stringify(policy)) return;
  policy = latest;
  const dimensions = new Set([...Object.values(policy.limits).flatMap((rule) => rule.per), "ip"]);
  const field = (name) => element("label", {}, name, element("input", { name }));
  byId("dimensions").replaceChildren(...[...dimensions].map(field));
  form.elements.plan.replaceChildren(new Option("no plan", ""), ...policy.plans.map((plan) => new Option(plan)));
}

export async function openCaller(chosen, limit) {
  const found = await api("usage", { subject: chosen }).catch((error) => {
    byId("caller").hidden = true;
    subject = null;
    say(error.message, "bad");
  });
  if (!found) return;
  if (!policy) usePolicy(await api("policy")); // the list of callers may have loaded first
  subject = found.subject;
  const given = new Set(Object.keys(subject).map(dimensionOf));
  const limits = Object.keys(policy.limits).filter((name) => {
    const { per } = policy.limits[name];
    return per.length ? given.has(per[0]) : !given.size; // never change everyone's ceiling from one caller's page
  });
  form.elements.limit.replaceChildren(...limits.map((name) => new Option(name, name, false, name === limit)));
  byId("lookup").reset(); // what was typed may be an API key
  byId("caller").hidden = false;
  say("");
  showUsage(found.limits);
  byId("caller-title").focus();
}

export async function refreshCaller() {
  const asked = subject;
  const found = asked && (await api("usage", { subject: asked }));
  if (found && asked === subject) showUsage(found.limits);
}

function showUsage(limits) {
  const banned = Object.values(limits).some((use) => use.banned);
  byId("subject").replaceChildren(subjectLabel(subject), banned ? tag("banned", "bad") : "");
  const rows = Object.entries(limits).map(([name, use]) => [cell("", name), cell("", gauge(use)), cell("", use.source)]);
  fill(byId("usage"), rows);
}

function showFields() {
  const wanted = FIELDS[form.elements.action.value];
  for (const name of new Set(Object.values(FIELDS).flat())) {
    const field = form.elements[name];
    field.disabled = field.parentElement.hidden = !wanted.includes(name);
  }
}

/** The subject, less the dimensions that a limit does not count by. */
function subjectFor(limit) {
  const counted = ([name]) => !limit || policy.limits[limit].per.includes(dimensionOf(name));
  return Object.fromEntries(Object.entries(subject).filter(counted));
}

async function applyChange() {
  const { action, ...call } = Object.fromEntries([...new FormData(form)].map(([name, text]) => [name, text || null]));
  if (call.ceiling) call.ceiling = Number(call.ceiling);
  const change = await api(action, { ...call, subject: subjectFor(call.limit) });
  const beaten = Object.keys(change.overridden_by);
  const warning = beaten.length ? ` A grant still overrides it for ${beaten.join(", ")}.` : "";
  say(`Done: ${terms(action, change.old)} → ${terms(action, change.new)}.${warning}`, "good");
  document.dispatchEvent(new Event("changed"));
}

function say(textContent, className = "") {
  Object.assign(byId("outcome"), { textContent, className });
}

byId("lookup").addEventListener("submit", (event) => {
  event.preventDefault();
  const typed = [...new FormData(event.target)].map(([name, text]) => [name, text.trim()]);
  openCaller(Object.fromEntries(typed.filter(([, text]) => text)));
});
form.addEventListener("submit", (event) => {
  event.preventDefault();
  applyChange().catch((error) => say(error.message, "bad"));
});
form.elements.action.addEventListener("change", showFields);
showFields();
