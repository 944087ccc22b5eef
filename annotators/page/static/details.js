// The answers on a pair's aspects, and the tables of --browse. Every cell is set as text.

import { $, element } from "./dom.js";

const number = (value) => (value === null ? "–" : value.toFixed(2));

function verdict(label) {
  if (label === 0.5) return "tie";
  const [winner, share] = label > 0.5 ? ["A", label] : ["B", 1 - label];
  return share === 1 ? winner : `${winner} ${Math.round(share * 100)}%`;
}

const CHOICES = { a: "A", b: "B", tie: "tie", skip: "skipped" };
export const spaced = (aspect) => aspect.replaceAll("_", " ");

export function showAspects(question) {
  const chips = (question?.choices ?? []).map(([aspect, choice]) => {
    const chip = element("span", { ariaCurrent: String(aspect === question.aspect) });
    chip.append(element("bdi", { textContent: spaced(aspect) }), choice ? `: ${CHOICES[choice]}` : "");
    return chip;
  });
  $("aspects").replaceChildren(...chips);
}

export function showDetails({ question, failures_redrawn }) {
  fill(
    "judgments",
    ["Label set", "Prefers", "Score A", "Score B", "Reason"],
    question.judgments.map((row) => [row.labels, verdict(row.label), ...row.scores.map(number), row.reason ?? "–"]),
  );
  const both = (name, cell) => [name, ...question.segments.map(cell)];
  // Where failures were drawn again, every episode is stored as a success, even one that handled the wrong object.
  const success = both("episode succeeds", (segment) => ({ true: "yes", false: "no" })[segment.success] ?? "–");
  fill(
    "facts",
    ["", "A", "B"],
    [
      both("policy", (segment) => segment.policy),
      both("steps", (segment) => segment.steps.join("–")),
      ...(failures_redrawn ? [] : [success]),
      ...question.segments[0].causes.map(([name], k) => both(name, (segment) => segment.causes[k][1] ?? "–")),
      both("return", (segment) => number(segment.return)),
      ...question.segments[0].terms.map(([name], k) => both(name, (segment) => number(segment.terms[k]?.[1] ?? null))),
    ],
  );
}

function fill(id, header, rows) {
  const line = (tag, cells) => {
    const row = document.createElement("tr");
    row.append(...cells.map((textContent) => element(tag, { textContent })));
    return row;
  };
  $(id).replaceChildren(line("th", header), ...rows.map((cells) => line("td", cells)));
}
