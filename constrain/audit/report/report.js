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
const DEFAULTS = { search: "", candidate: "", show: "all", order: "gravest" };
let columns = [];
let shown = [];
let opened = null;

function readCase(line, index) {
  const tab = line.indexOf("\t");
  const [id, prompt, expected, rawRuns, margin, disputed] = JSON.parse(line.slice(0, tab));
  const runs = rawRuns.map(([answer, right, causes, error, changed, moved, before, ran]) => {
    const kinds = error && ran ? ["fault"] : Object.values(causes);
    const lost = right === false && rawRuns[reference][1];
    const marks = { all: true, changed, lost, wrong: right === false, fault: kinds.includes("fault"), moved, disputed, ...causes };
    const severity = kinds.reduce((sum, kind) => sum + WEIGHTS[kind], 20 * (moved + disputed) + 10 * changed + 5 * !!lost);
    return { answer, right, causes, error, before, ran, marks, severity };
  });
  const words = [id, prompt, expected, ...runs.map((run) => run.answer)].join("\n").toLowerCase();
  return { index, id, prompt, expected, runs, margin, words, rest: line.slice(tab + 1) };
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

// Where to begin showing `text`, so that the place at which it first leaves one of the `others` is in view.
function startNear(text, others) {
  const partings = others.filter((other) => other !== null && other !== text).map((other) => {
    let shared = 0;
    while (shared < text.length && text[shared] === other[shared]) shared++;
    return shared;
  });
  const first = Math.min(...partings);
  return first > 32 && first < Infinity ? first - 20 : 0;
}

const from = (text, start) => (start ? "\u2026" + text.slice(start).replace(/^\p{Cs}/u, "") : text);

function answer(run, longest, others = []) {
  if (!run.ran) return make("span", "quiet", run.error);
  if (run.error) return [tag("error", "fault"), " ", label(run.error, longest)];
  const mark = run.right === null ? "" : make("span", run.right ? "right" : "wrong", run.right ? "\u2713" : "\u2717");
  return [visible(from(run.answer, run.answer.length > longest ? startNear(run.answer, others) : 0), longest), mark];
}

const headings = () => ["Case", "Expected", ...columns.map((column) => names[column]), "Least margin"];

function caseRow(item) {
  const answers = columns.map((column) => item.runs[column]).filter((run) => !run.error).map((run) => run.answer);
  const cells = columns.map((column) => {
    const run = item.runs[column];
    const tags = Object.entries(run.causes).map(([cause, kind]) => tag(cause, kind));
    const others = run.marks.changed ? [item.runs[reference].answer] : [...answers, run.before];
    return make("td", run.marks.changed ? "differs" : "", answer(run, 60, others), tags);
  });
  const expected = make("td", "", item.expected !== null && visible(item.expected, 60));
  const row = make("tr", "", make("td", "", label(item.id, 32)), expected, cells, make("td", "number", nats(item.margin)));
  headings().forEach((name, index) => (row.children[index].dataset.name = name));
  // Only the open row is a stop for Tab.
  row.tabIndex = -1;
  row.onclick = () => {
    openCase(item, row);
    saveState("pushState");
  };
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
  const top = make("tr", "", make("th"), columns.map((column) => spanning(make("th", "first", label(names[column], 40)))));
  const second = columns.flatMap(() => labels.map((text, index) => make("th", index ? "" : "first", text)));
  const rows = Array.from({ length }, (_, step) => {
    const cells = columns.flatMap((column) => cellsOf(column, step) ?? spanning(make("td", "first")));
    return make("tr", "", make("td", "", step), cells);
  });
  const head = make("thead", "", top, make("tr", "", make("th", "", "Step"), second));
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

const note = ([cause, kind, step, detail]) => make("div", "", tag(cause, kind), ` Step ${step}: ${detail}`);

// What a candidate does otherwise than the reference, and any precision otherwise than in the baseline.
function divergences(item, runs) {
  return columns.flatMap((column) => {
    const { answer, before, marks } = item.runs[column];
    const parts = [];
    const sideBySide = (title, other) => {
      const start = startNear(answer, [other]);
      return make("p", "divergence", label(names[column]), " answers ", visible(from(answer, start), 200), title, visible(from(other, start), 200));
    };
    if (marks.changed) {
      const parting = runs[column].own.findIndex((step, index) => step[2][0] !== runs[reference].own[index]?.[2][0]);
      const flags = runs[column].flags.filter((flag) => flag[0] === "precision");
      const first = flags.find((flag) => flag[2] >= parting) ?? flags[0];
      parts.push(sideBySide(` where ${cut(names[reference], 40)} answers `, item.runs[reference].answer));
      if (first) parts[0].append(note(first));
    }
    if (before !== null) parts.push(sideBySide(" where the baseline has ", before));
    return parts;
  });
}

function findings(item, runs) {
  const inReference = new Set(runs[reference].flags.map(([cause, , step]) => `${cause} ${step}`));
  const rows = columns.map((column) => {
    const run = runs[column];
    const isShared = ([cause, kind, step]) => column !== reference && kind === "note" && inReference.has(`${cause} ${step}`);
    const gravestFirst = [...run.flags].sort((a, b) => WEIGHTS[b[1]] - WEIGHTS[a[1]]);
    const notes = gravestFirst.filter((flag) => !isShared(flag)).map(note);
    const shared = gravestFirst.filter(isShared).map(note);
    if (shared.length) notes.push(make("details", "", make("summary", "quiet", `${shared.length} that the reference has too`), shared));
    if (run.reply) notes.unshift(make("details", "", make("summary", "quiet", "The reply as it was written"), prose(run.reply)));
    if (run.observed) notes.unshift(make("div", "", tag("observed", "note"), ` ${run.observed}`));
    const free = !item.runs[column].error && visible(run.free, 400);
    return make("tr", "", [label(names[column]), answer(item.runs[column], Infinity), free, make("div", "notes", notes)].map((cell) => make("td", "", cell)));
  });
  const head = make("thead", "", make("tr", "", ["", "Answer", "Free text", "Findings"].map((text) => make("th", "", text))));
  return make("div", "wide", make("table", "why", head, make("tbody", "", rows)));
}

function openCase(item, row) {
  if (opened) {
    opened.row.removeAttribute("aria-selected");
    opened.row.tabIndex = -1;
  }
  opened = { item, row };
  row.setAttribute("aria-selected", "true");
  row.tabIndex = 0;
  const { kind, constraint, observed, runs } = JSON.parse(item.rest);
  const block = (title, text) => make("div", "", make("h3", "", title), prose(text));
  const question = [
    item.prompt && block("Prompt", item.prompt),
    block(kind === "row" ? "Row" : `Constraint: ${kind}`, constraint),
    item.expected && block("Expected", item.expected),
  ];
  const parts = [
    make("h2", "", label(item.id)),
    divergences(item, runs),
    make("div", "question", question),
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

function filter(wanted) {
  const words = byId("search").value.toLowerCase();
  const mark = byId("show").value;
  const chosen = byId("candidate").value ? [Number(byId("candidate").value)] : [...names.keys()];
  columns = [...new Set([reference, ...chosen])].sort((a, b) => a - b);
  const severity = (item) => chosen.reduce((sum, column) => sum - item.runs[column].severity, 0);
  const key = { gravest: severity, margin: (item) => item.margin ?? 1e9, given: (item) => item.index }[byId("order").value];
  const matches = (item) => chosen.some((column) => item.runs[column].marks[mark]) && item.words.includes(words);
  shown = cases.filter(matches).sort((a, b) => key(a) - key(b));
  byId("count").textContent = `${shown.length.toLocaleString("en")} of ${cases.length.toLocaleString("en")} cases`;
  byId("head").replaceChildren(...headings().map((name) => make("th", "", label(name, 40))));
  byId("head").lastChild.className = "number";
  byId("rows").replaceChildren();
  byId("detail").replaceChildren();
  opened = null;
  if (!shown.length) return;
  const index = Math.max(0, shown.findIndex((item) => item.id === wanted));
  while (byId("rows").children.length <= index) showMore();
  const row = byId("rows").children[index];
  byId("list").scrollTop = index ? row.offsetTop - 3 * byId("head").offsetHeight : 0;
  openCase(shown[index], row);
}

// The address holds the filters and the open case, so that a link and Back both restore them.
function saveState(how) {
  const state = new URLSearchParams(Object.keys(DEFAULTS).map((id) => [id, byId(id).value]).filter(([id, value]) => value !== DEFAULTS[id]));
  if (opened) state.set("case", opened.item.id);
  if (`#${state}` !== location.hash) history[how](null, "", `#${state}`);
}

function loadState() {
  const state = new URLSearchParams(location.hash.slice(1));
  for (const [id, fallback] of Object.entries(DEFAULTS)) {
    byId(id).value = state.get(id) ?? fallback;
    if (byId(id).selectedIndex === -1) byId(id).value = fallback;
  }
  filter(state.get("case"));
}

for (const id of Object.keys(DEFAULTS)) {
  byId(id).addEventListener("input", () => {
    filter();
    saveState(id === "search" ? "replaceState" : "pushState");
  });
}
byId("rows").addEventListener("keydown", (event) => {
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (event.key === "Enter") byId("detail").focus();
  if (!step) return;
  event.preventDefault();
  const index = opened.row.sectionRowIndex + step;
  if (index === byId("rows").children.length) showMore();
  const row = byId("rows").children[index];
  if (!row) return;
  openCase(shown[index], row);
  row.focus();
  saveState("replaceState");
});
byId("list").addEventListener("scroll", ({ target }) => {
  if (target.scrollTop + 3 * target.clientHeight > target.scrollHeight) showMore();
});
addEventListener("popstate", loadState);
loadState();
