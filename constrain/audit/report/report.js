// The table of cases and the step view. Data only ever becomes text nodes, and rows are made as they scroll in.
"use strict";

const PAGE = 100;
const WEIGHTS = { fault: 100, warning: 4, note: 0.1 };
const BLANKS = { " ": "\u2423", "\n": "\u21b5", "\t": "\u21e5" };
const ANY_BLANK = /([\p{Z}\p{C}]+)/u;
const ODD_BLANK = /((?! )[\p{Z}\p{C}])/u;
const ODD_IN_PROSE = /((?![ \n\t])[\p{Z}\p{C}])/u;

const byId = (id) => document.getElementById(id);
const [headerLine, ...caseLines] = byId("data").textContent.split("\n").filter(Boolean);
const { names, reference } = JSON.parse(headerLine);
const cases = caseLines.map(readCase);
let shown = [];
let opened = null;

function readCase(line, index) {
  const tab = line.indexOf("\t");
  const [id, prompt, expected, rawRuns, margin, moved, disputed] = JSON.parse(line.slice(0, tab));
  const runs = rawRuns.map(([answer, right, causes, error]) => ({ answer, right, causes, error }));
  const kinds = runs.flatMap((run) => (run.error ? ["fault"] : Object.values(run.causes)));
  const wrong = runs.some((run) => run.right === false);
  const marks = {
    all: true,
    changed: new Set(runs.filter((run) => !run.error).map((run) => run.answer)).size > 1,
    lost: wrong && runs[reference].right,
    fault: kinds.includes("fault"),
    wrong,
    moved,
    disputed,
    ...Object.assign({}, ...runs.map((run) => run.causes)),
  };
  const gravity = kinds.reduce((sum, kind) => sum + WEIGHTS[kind], 20 * (moved + disputed) + 10 * marks.changed + 5 * !!marks.lost);
  const words = [id, prompt, expected, ...runs.map((run) => run.answer)].join("\n").toLowerCase();
  return { index, id, prompt, expected, runs, margin, marks, gravity, words, rest: line.slice(tab + 1) };
}

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  for (const child of children.flat()) if (child || child === 0) element.append(child);
  return element;
}

const cut = (text, longest) => (text.length > longest ? text.slice(0, longest).replace(/\p{Cs}$/u, "") + "\u2026" : text);

// What `hidden` matches gets a coloured stand-in, so that " cat" and "cat" look different.
function spelled(text, hidden) {
  const standIn = (blank) => BLANKS[blank] ?? `\\u{${blank.codePointAt(0).toString(16)}}`;
  const parts = new DocumentFragment();
  text.split(hidden).forEach((part, index) => parts.append(index % 2 ? make("span", "blank", [...part].map(standIn).join("")) : part));
  return parts;
}

const visible = (text, longest = Infinity) =>
  make("span", "text", text ? spelled(cut(text, longest), ANY_BLANK) : make("span", "blank", "empty"));
const label = (text, longest = Infinity) => make("bdi", "", spelled(cut(text, longest), ODD_BLANK));

// Prose keeps its spaces and lines, but for those at the end, which decide what the model writes next.
function prose(text) {
  const body = text.trimEnd();
  return make("pre", "", spelled(body, ODD_IN_PROSE), spelled(text.slice(body.length), ANY_BLANK));
}

const percent = (share) => (share < 0.001 ? "<0.1%" : `${(100 * share).toFixed(share < 0.1 ? 1 : 0)}%`);
const nats = (value) => (value === null ? "" : String(Number(value.toPrecision(2))));
const tag = (cause, kind) => make("span", `tag ${kind}`, cause);

function answer(run, longest) {
  if (run.error) return [tag("error", "fault"), " ", label(run.error, longest)];
  const mark = run.right === null ? "" : make("span", run.right ? "right" : "wrong", run.right ? "\u2713" : "\u2717");
  return [visible(run.answer, longest), mark];
}

function caseRow(item) {
  const cells = item.runs.map((run) => {
    const tags = Object.entries(run.causes).map(([cause, kind]) => tag(cause, kind));
    return make("td", run.error || item.runs[reference].error || run.answer === item.runs[reference].answer ? "" : "differs", answer(run, 40), tags);
  });
  const expected = make("td", "", item.expected !== null && visible(item.expected, 40));
  const row = make("tr", "", make("td", "", label(item.id, 32)), expected, cells, make("td", "number", nats(item.margin)));
  row.tabIndex = 0;
  row.onclick = row.onfocus = () => row === opened || openCase(item, row);
  return row;
}

function tokenCell([text, id, probability, ends], differs, className = "") {
  const cell = make("td", `${className} ${differs ? "differs" : ""}`, ends ? "end: " : "", visible(text));
  cell.append(make("span", "quiet", percent(probability)));
  cell.title = `token ${id}`;
  return cell;
}

const choice = (token) => (token[3] ? "end" : token[1]);

// `cellsOf(column, step)` gives one precision's cells at one step, or nothing if its run is over.
function stepTable(labels, length, cellsOf) {
  const spanning = (element) => Object.assign(element, { colSpan: labels.length });
  const top = make("tr", "", make("th"), names.map((name) => spanning(make("th", "first", label(name, 40)))));
  const headings = names.flatMap(() => labels.map((text, index) => make("th", index ? "" : "first", text)));
  const rows = Array.from({ length }, (_, step) => {
    const cells = names.flatMap((_, column) => cellsOf(column, step) ?? spanning(make("td", "first")));
    return make("tr", "", make("td", "", step), cells);
  });
  const head = make("thead", "", top, make("tr", "", make("th", "", "Step"), headings));
  return make("div", "wide", make("table", "steps", head, make("tbody", "", rows)));
}

function ownSteps(runs) {
  const length = Math.max(...runs.map((run) => run.own.length));
  return stepTable(["Free top", "Top valid", "Pick", "Margin"], length, (column, step) => {
    if (!runs[column].own[step]) return null;
    const [free, valid, pick, margin, mass, forced] = runs[column].own[step];
    const theirs = runs[reference].own[step];
    const tags = runs[column].flags.filter((flag) => flag[2] === step && flag[0] !== "precision").map(([cause, kind]) => tag(cause, kind));
    const last = make("td", "", make("span", "quiet", forced ? "forced" : nats(margin)), tags);
    last.title = `valid mass ${percent(mass)}`;
    return [tokenCell(free, false, "first"), tokenCell(valid), tokenCell(pick, !theirs || choice(theirs[2]) !== choice(pick)), last];
  });
}

function sharedSteps(runs) {
  const base = runs[reference].own;
  return stepTable(["Free top", "Top valid", "Margin", "KL"], base.length, (column, step) => {
    const [theirFree, theirValid, , theirMargin] = base[step];
    const ours = column === reference ? [theirFree, theirValid, theirMargin, null] : runs[column].shared[step];
    if (!ours) return null;
    const [free, valid, margin, kl] = ours;
    const tokens = [tokenCell(free, free[1] !== theirFree[1], "first"), tokenCell(valid, choice(valid) !== choice(theirValid))];
    return [...tokens, make("td", "quiet", nats(margin)), make("td", "quiet", nats(kl))];
  });
}

function findings(item, runs) {
  const rows = runs.map((run, column) => {
    const gravestFirst = [...run.flags].sort((a, b) => WEIGHTS[b[1]] - WEIGHTS[a[1]]);
    const notes = gravestFirst.map(([cause, kind, step, detail]) => make("div", "", tag(cause, kind), ` Step ${step}: ${detail}`));
    if (run.observed) notes.unshift(make("div", "", tag("observed", "note"), ` ${run.observed}`));
    const free = !item.runs[column].error && visible(run.free, 400);
    return make("tr", "", [label(names[column]), answer(item.runs[column], Infinity), free, make("div", "notes", notes)].map((cell) => make("td", "", cell)));
  });
  const head = make("thead", "", make("tr", "", ["", "Answer", "Free text", "Findings"].map((text) => make("th", "", text))));
  return make("div", "wide", make("table", "why", head, make("tbody", "", rows)));
}

function openCase(item, row) {
  opened?.removeAttribute("aria-selected");
  (opened = row).setAttribute("aria-selected", "true");
  const { kind, constraint, observed, runs } = JSON.parse(item.rest);
  const block = (title, text) => make("div", "", make("h3", "", title), prose(text));
  const parts = [
    make("h2", "", label(item.id)),
    make("div", "question", block("Prompt", item.prompt), block(`Constraint: ${kind}`, constraint)),
    observed !== null && make("p", "", "Observed elsewhere: ", visible(observed)),
    make("h3", "", "Why"),
    findings(item, runs),
    make("h3", "", "Each precision's own run"),
    ownSteps(runs),
    runs.some((run) => run.shared.length) && [make("h3", "", "On the token ids of ", label(names[reference])), sharedSteps(runs)],
  ];
  byId("detail").replaceChildren(make("div", "", ...parts));
  const prompt = byId("detail").querySelector("pre");
  prompt.scrollTop = prompt.scrollHeight;
}

function showMore() {
  const start = byId("rows").children.length;
  byId("rows").append(...shown.slice(start, start + PAGE).map(caseRow));
}

function filter() {
  const words = byId("search").value.toLowerCase();
  const mark = byId("show").value;
  const key = { gravest: (item) => -item.gravity, margin: (item) => item.margin ?? 1e9, given: (item) => item.index }[byId("order").value];
  shown = cases.filter((item) => item.marks[mark] && item.words.includes(words)).sort((a, b) => key(a) - key(b));
  byId("count").textContent = `${shown.length.toLocaleString("en")} of ${cases.length.toLocaleString("en")} cases`;
  byId("rows").replaceChildren();
  byId("detail").replaceChildren();
  byId("list").scrollTop = 0;
  showMore();
  byId("rows").firstChild?.click();
}

for (const id of ["search", "show", "order"]) byId(id).addEventListener("input", filter);
byId("list").addEventListener("scroll", ({ target }) => {
  if (target.scrollTop + 3 * target.clientHeight > target.scrollHeight) showMore();
});
filter();
