import { element, number, tag, timeOfDay } from "./view.js";

const MOST_BARS = 60;

const sum = (counts) => counts.reduce((total, count) => total + count, 0);

/** One limit's card: refused stacked on admitted, for the last `seconds`. */
export function chart(name, rule, history, seconds) {
  const bars = barsOf(history, history.limits[name], seconds);
  const peak = Math.max(...bars.map((bar) => bar.admitted + bar.refused));
  const refused = rule.shadow ? "over limit" : "refused";
  const barSeconds = seconds / bars.length;
  const columns = bars.map((bar) => {
    const title = `${timeOfDay(bar.start)}: ${number(bar.admitted)} admitted, ${number(bar.refused)} ${refused}`;
    return element("div", { title }, segment("refused", bar.refused, peak), segment("admitted", bar.admitted, peak));
  });
  const total = (outcome, words) => {
    const count = element("strong", {}, number(sum(bars.map((bar) => bar[outcome]))));
    return element("span", { className: `key ${outcome}` }, count, ` ${words}`);
  };
  const allowance = rule.period ? `${number(rule.ceiling)} / ${rule.period}` : `${number(rule.ceiling)} at once`;
  const ariaLabel = `${name} over time: at most ${number(peak)} decisions in ${barSeconds} seconds`;
  return element(
    "figure",
    { className: rule.shadow ? "card shadow" : "card" },
    element(
      "figcaption",
      {},
      element("h3", {}, name),
      rule.shadow && tag("shadow"),
      element("span", { className: "muted" }, [allowance, rule.per.join(", ")].filter(Boolean).join(" per ")),
    ),
    element("p", { className: "totals" }, total("admitted", "admitted"), total("refused", refused)),
    element("p", { className: "axis" }, peak ? `${number(peak)} in ${barSeconds} s` : "No decisions"),
    element("div", { className: "plot", role: "img", ariaLabel }, ...columns),
    element("p", { className: "axis" }, element("span", {}, timeOfDay(bars[0].start)), element("span", {}, "now")),
  );
}

function barsOf({ start, step }, { admitted, refused }, seconds) {
  const steps = seconds / step;
  const width = Math.ceil(steps / MOST_BARS);
  return Array.from({ length: steps / width }, (_, bar) => {
    const from = admitted.length - steps + bar * width;
    const within = (counts) => sum(counts.slice(from, from + width));
    return { start: start + from * step, admitted: within(admitted), refused: within(refused) };
  });
}

function segment(className, count, peak) {
  if (!count) return null;
  const node = element("span", { className });
  node.style.height = `${(count / peak) * 100}%`;
  return node;
}
