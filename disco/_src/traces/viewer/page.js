"use strict";
// Every string from the data goes into the page through `textContent`.

const RUNS = JSON.parse(document.getElementById("data").textContent);
const CHAT_TURN_MS = 800, STEP_MS = 150, STEPS_SHOWN = 4, ADDRESS_DELAY_MS = 400;
const WORDY_LETTERS = 200, FOLD_LINES = 12, FOLD_LETTERS = 1000, LABEL_LETTERS = 110;
const COLUMN_PX = 152, WORDY_COLUMN_PX = 288, GAP_PX = 8;
const PROMPT_PARTS = { system: "System prompt", opening: "Opening messages", task: "Task", tools: "Tools", options: "Options" };
const HASH = /^[0-9a-f-]{8,}$/i;
const $ = (id) => document.getElementById(id);

// `followed` is the group that the user chose, or came to with a run. Other steps are searched for its task.
let group, followed, followedRun, cards, turn = 0, timer = null, addressTimer = null, usingPointer = false;

function element(tag, className = "", text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

const number = (x, digits = group.digits) => String(+(Math.abs(x) < 10 ** digits ? x.toPrecision(digits) : x.toFixed())).replace("-", "−");
const count = (n) => n.toLocaleString("en");
const lastTurn = () => Math.max(...group.rollouts.map((rollout) => rollout.turns.length));
const isChat = () => group.rollouts[0].is_chat;
const differs = (part) => group.prompts.some((prompt) => prompt[part] !== group.prompts[0][part]);

// A paragraph, and if it is long, a button that unfolds it.
function foldable(className, text) {
  const paragraph = element("p", className, text), lines = text.trimEnd().split("\n").length;
  if (lines <= FOLD_LINES && text.length <= FOLD_LETTERS) return [paragraph];
  const button = element("button", "more");
  function toggle() {
    const folded = paragraph.classList.toggle("folded");
    const size = lines > FOLD_LINES ? `${count(lines)} lines` : `${count(text.length)} characters`;
    Object.assign(button, { textContent: folded ? `Show all ${size}` : "Show less", ariaExpanded: String(!folded) });
    if (folded && button.isConnected) button.scrollIntoView({ block: "nearest" });
  }
  button.addEventListener("click", toggle);
  toggle();
  return [paragraph, button];
}

function turnItem({ speaker, thought, text, calls, notes = [] }) {
  const item = element("li");
  if (speaker) item.append(element("p", "speaker", speaker));
  if (thought) item.append(...foldable("thought", thought));
  if (text) item.append(...foldable("text", text));
  for (const { call, speaker, reply } of calls) {
    item.append(element("p", "call", call));
    if (speaker) item.append(element("p", "speaker", speaker));
    if (reply !== undefined) item.append(...foldable("reply", reply));
  }
  for (const note of notes) item.append(...foldable("note", note));
  return item;
}

function chip({ reward, advantage }) {
  if (advantage === null) return element("p", "chip", reward === null ? "no reward" : `reward ${reward}`);
  const sign = advantage > 0 ? "+" : advantage < 0 ? "−" : "";
  const kind = advantage > 0 ? " good" : advantage < 0 ? " bad" : "";
  const size = Math.abs(advantage), shown = size && size < 0.01 ? size.toPrecision(1) : size.toFixed(2);
  return element("p", "chip" + kind, `reward ${number(reward)}\nadvantage ${sign}${shown}`);
}

function arraysTable(arrays) {
  if (!arrays) return element("p", "quiet", "This trace is only text.");
  const table = element("table"), steps = arrays.action.length;
  const names = Object.keys(arrays).filter((name) => name !== "observation");
  const head = table.createTHead().insertRow(), body = table.createTBody();
  for (const name of ["t", ...names, "boundary", "observation"]) head.append(element("th", "", name));
  for (let t = 0; t <= steps; t++) {
    const row = body.insertRow();
    const ending = arrays.terminated[t] ? "terminates" : arrays.truncated[t] ? "is cut short" : "";
    const opening = arrays.first[t] ? (t < steps ? "opens" : "the next opens") : "";
    const last = t === steps && !opening ? "last observation" : "";
    row.classList.toggle("opens", Boolean(opening));
    row.classList.toggle("ends", Boolean(ending));
    const boundary = [opening, ending, last].filter(Boolean).join(", ");
    for (const value of [t, ...names.map((name) => arrays[name][t]), boundary, arrays.observation[t]]) {
      row.append(element("td", "", value ?? ""));
    }
  }
  const frame = Object.assign(element("div", "arrays"), { tabIndex: 0 });
  frame.append(table);
  return frame;
}

// Marks a turn's rows, and scrolls to them within their frame, so that the page stays where it is.
// A language model has a row for each token of its last turn. Elsewhere a row is the turn's observation.
function followRows(frame, arrays, shown) {
  if (!arrays) return;
  const rows = [...frame.querySelector("tbody").rows];
  const current = arrays.turn ? rows.filter((_, t) => arrays.turn[t] === shown) : rows.slice(shown, shown + 1);
  for (const row of frame.querySelectorAll(".current")) row.classList.remove("current");
  for (const row of current) row.classList.add("current");
  frame.scrollTop = (current[0]?.offsetTop ?? 0) - frame.clientHeight / 3;
}

// What is said of a rollout once it has ended.
function outcome(rollout) {
  const parts = [chip(rollout)], { cut, preferred } = rollout;
  if (typeof preferred === "boolean") parts.push(element("p", preferred ? "label good" : "label bad", preferred ? "Preferred" : "Rejected"));
  if (cut) parts.push(element("p", "cut", `Cut short. ${cut}`));
  return parts;
}

// One rollout's column, with its outcome on top. `show` brings it to a turn.
function makeCard(rollout, index) {
  const { turns, frames, arrays, is_chat } = rollout, raw = $("raw").checked;
  const card = element("article", is_chat ? "" : "steps"), list = element("ol");
  const ending = outcome(rollout), running = element("p", "running", "running\n\u00a0");
  const canvas = element("canvas"), sheet = new Image(), seen = element("p", "reply observation");
  const table = raw ? arraysTable(arrays) : null;
  card.append(element("h2", "", `Rollout ${index + 1}`), running, ...ending);
  for (const [part, title] of Object.entries(PROMPT_PARTS)) {
    if (differs(part)) card.append(element("h3", "", title), ...foldable("note", group.prompts[rollout.prompt][part] || "(none)"));
  }
  if (frames) {
    Object.assign(canvas, { width: frames.width, height: frames.height, role: "img" });
    Object.assign(sheet, { onload: show, src: frames.sheet });
  }
  card.append(...(raw ? [table] : is_chat ? [list] : [frames ? canvas : seen, list]));

  function show() {
    const shown = Math.min(turn, turns.length);
    running.hidden = turn >= turns.length;
    for (const part of ending) part.hidden = !running.hidden;
    if (raw) {
      followRows(table, arrays, shown);
    } else if (is_chat) {
      const isNext = list.children.length === shown - 1;
      while (list.children.length > shown) list.lastChild.remove();
      list.append(...turns.slice(list.children.length, shown).map(turnItem));
      if (isNext) list.scrollTop = list.lastChild.offsetTop;
    } else {
      list.replaceChildren(...turns.slice(Math.max(shown - STEPS_SHOWN, 0), shown).map(turnItem));
      // Where an episode's last observation was dropped, its row holds the next episode's first.
      const row = shown > 0 && arrays.first[shown] ? shown - 1 : shown;
      seen.textContent = arrays.observation[row] ?? "";
      if (frames && sheet.complete) drawFrame(canvas, sheet, frames, row);
    }
  }
  return { card, show };
}

function drawFrame(canvas, sheet, { width, height, columns }, row) {
  const x = (row % columns) * width, y = Math.floor(row / columns) * height;
  canvas.getContext("2d").drawImage(sheet, x, y, width, height, 0, 0, width, height);
  canvas.ariaLabel = `The observation after ${row} steps`;
}

function showCounts() {
  const { rollouts } = group, done = rollouts.filter(({ turns }) => turns.length <= turn);
  const rewards = done.map(({ reward }) => reward).filter(Number.isFinite);
  // At the end, the mean includes the rollouts that are not shown.
  const scale = 2 ** Math.ceil(Math.log2(rewards.length));  // So that the sum cannot overflow.
  const mean = turn === lastTurn() ? group.mean : rewards.reduce((a, b) => a + b / scale, 0) / rewards.length * scale;
  const numCut = done.filter(({ cut }) => cut).length;
  let numCalls = 0, latest = { at: -1, call: "–" };
  for (const { turns } of rollouts) {
    turns.slice(0, turn).forEach(({ calls }, at) => {
      numCalls += calls.length;
      if (calls.length && at >= latest.at) latest = { at, call: calls.at(-1).call };
    });
  }
  $("turn").textContent = `${turn} / ${lastTurn()}`;
  $("finished").textContent = `${done.length - numCut} / ${rollouts.length}` + (numCut ? `, ${numCut} cut short` : "");
  $("calls").textContent = numCalls;
  $("last").textContent = $("last").title = latest.call;
  $("average").textContent = rewards.length ? number(mean) : "–";
  $("size").textContent = group.size + (group.size > rollouts.length ? ` (${rollouts.length} shown)` : "");
}

function goTo(wanted) {
  turn = Math.max(0, Math.min(wanted, lastTurn()));
  if (turn === lastTurn()) setPlaying(false);
  for (const { show } of cards) show();
  showCounts();
  addressTimer ??= setTimeout(writeAddress, ADDRESS_DELAY_MS);  // Browsers limit how often it may change.
}

function setPlaying(playing) {
  const delay = (isChat() ? CHAT_TURN_MS : STEP_MS) / $("speed").valueAsNumber;
  clearInterval(timer);
  timer = playing ? setInterval(() => goTo(turn + 1), delay) : null;
  // Not `disabled`, which would take the focus from a keyboard's user.
  $("play").ariaDisabled = String(playing);
  $("pause").ariaDisabled = String(!playing);
}

function play() {
  if (turn === lastTurn()) goTo(0);
  setPlaying(turn < lastTurn());
}

function stopAt(wanted) {
  setPlaying(false);
  goTo(wanted);
}

// Fills a list anew, and chooses the item called `wanted`, or else the one at `fallback`.
function offer(id, items, name, label, wanted, fallback) {
  $(id).replaceChildren(...items.map((item) => new Option(label(item), name(item))));
  const found = items.findIndex((item) => String(name(item)) === wanted);
  $(id).selectedIndex = found < 0 ? fallback : found;
  return items[$(id).selectedIndex];
}

// A group as the list shows it: by its task, and by its name only if a person chose that.
function groupLabel({ name, family, title, mean, rollouts }) {
  const letters = [...title.replace(/\s+/g, " ").trim()];
  const task = letters.slice(0, LABEL_LETTERS).join("") + (letters.length > LABEL_LETTERS ? "…" : "");
  const reward = rollouts.some((x) => x.advantage !== null) ? `mean reward ${number(mean, 3)}` : "";
  return [task && HASH.test(name) ? "" : name, family, task, reward].filter(Boolean).join(" · ");
}

// The group that comes nearest to the followed task, and a notice unless it is sure to be that task.
// A name may stand for another task at each step, so it only breaks ties.
function counterpart(groups) {
  const wanted = followed.key, ordered = groups.toSorted((a, b) => (b.name === followed.name) - (a.name === followed.name));
  const samePrompt = ordered.filter(({ key }) => key.prompt === wanted.prompt);
  const sameWords = samePrompt.filter(({ key }) => key.later === wanted.later);
  const isKnown = ({ key }) => key.start !== null && wanted.start !== null;
  const candidates = [
    [sameWords.find((x) => isKnown(x) && x.key.start === wanted.start), ""],
    [sameWords.find((x) => !isKnown(x)), "This may be another task. Its prompt is the same, but the traces do not record what it started from."],
    [sameWords[0], "This is another task. Its prompt is the same, but it has another start."],
    [samePrompt[0], "This is another task. It opens alike, but the user's later messages differ."],
    [ordered[0], "This is another task. The one that you chose is not on this page for this run and training step."],
  ];
  return candidates.find(([found]) => found);
}

// Shows a place, by default at its last turn. Without a group, it looks for the followed one's counterpart.
function choose(place) {
  const nameOf = ({ name }) => name, run = offer("run", RUNS, nameOf, nameOf, place.run, 0);
  const step = offer("step", run.steps, (x) => x.step, (x) => count(x.step), place.step, run.steps.length - 1);
  const following = followed && !place.group, [match, doubt] = following ? counterpart(step.groups) : [];
  group = offer("group", step.groups, nameOf, groupLabel, following ? match.name : place.group, 0);
  const notices = ["run", "step", "group"].filter((id) => place[id] && place[id] !== $(id).value)
    .map((id) => `There is no ${id} ${place[id]} here, so this is another.`);
  if (doubt && group !== followed) notices.push(doubt);
  $("notice").textContent = notices.join(" ");
  if (!following || run !== followedRun) [followed, followedRun] = [group, run];
  showHeading(run, step);
  layOut();
  goTo(place.turn === undefined ? Infinity : Math.trunc(place.turn) || 0);
  setPlaying(timer !== null);
}

// The parts of the prompt that all rollouts share. The others are in each rollout's column.
function showHeading(run, step) {
  const [prompt] = group.prompts;
  $("task").textContent = differs("task") ? "These rollouts have different tasks." : prompt.task;
  for (const part of ["system", "opening", "tools", "options"]) {
    $(part).hidden = !prompt[part] || differs(part);
    $(part).lastChild.textContent = prompt[part];
  }
  const mean = step.mean === null ? "" : `, with a mean reward of ${number(step.mean)}`;
  const leftOut = step.num_groups - step.groups.length;
  $("about").textContent = `Episodes stored for this training step: ${count(step.episodes)}${mean}.`
    + (leftOut ? ` Groups left out: ${count(leftOut)} of ${count(step.num_groups)}. A larger --groups shows more.` : "")
    + (group.asked_alike ? "" : " The user's later messages differ between these rollouts.")
    + (run.shared_starts || isChat() ? "" : " These rollouts do not share a start.");
  $("calls-name").textContent = isChat() ? "Tool calls" : "Actions";
}

function layOut() {
  cards = group.rollouts.map(makeCard);
  $("rollouts").replaceChildren(...cards.map(({ card }) => card));
  balanceColumns();
}

// As few rows as fit, filled evenly: 4 + 4, and not 7 + 1.
function balanceColumns() {
  const wordy = group.rollouts.some(({ turns }) => turns.some((x) => JSON.stringify(x).length > WORDY_LETTERS));
  const fit = Math.floor(($("rollouts").clientWidth + GAP_PX) / ((wordy ? WORDY_COLUMN_PX : COLUMN_PX) + GAP_PX));
  const rows = Math.ceil(cards.length / ($("raw").checked ? 1 : Math.max(fit, 1)));
  $("rollouts").style.setProperty("--columns", Math.ceil(cards.length / rows));
}

function writeAddress() {
  clearTimeout(addressTimer);
  addressTimer = null;
  const place = Object.fromEntries(["run", "step", "group", "speed"].map((id) => [id, $(id).value]));
  const hash = `#${new URLSearchParams({ ...place, turn, raw: Number($("raw").checked) })}`;
  if (hash !== location.hash) history.replaceState(null, "", hash);
}

function readAddress() {
  const place = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  $("raw").checked = place.raw === "1";
  $("speed").value = place.speed ?? 1;
  followed = undefined;
  choose(place);
  showSpeed();
}

function showSpeed() {
  $("speed-text").textContent = `${$("speed").value}×`;
  setPlaying(timer !== null);
}

const BUTTONS = {
  play,
  pause: () => setPlaying(false),
  back: () => stopAt(turn - 1),
  forward: () => stopAt(turn + 1),
  end: () => stopAt(Infinity),
  reset: () => stopAt(0),
};
const KEYS = { ArrowLeft: "back", ArrowRight: "forward", r: "reset", R: "reset", e: "end", E: "end" };

for (const [id, action] of Object.entries(BUTTONS)) $(id).addEventListener("click", action);
for (const id of ["run", "step", "group"]) {
  $(id).addEventListener("change", () => {
    const place = { run: $("run").value, step: $("step").value, turn };
    if (id === "group") place.group = $("group").value;
    // To compare outcomes at once, unless the player is running.
    if (id === "group" || turn === lastTurn()) place.turn = timer === null ? Infinity : 0;
    choose(place);
  });
}
$("speed").addEventListener("input", showSpeed);
$("raw").addEventListener("change", () => {
  layOut();
  goTo(turn);
});
document.addEventListener("pointerdown", () => (usingPointer = true));
document.addEventListener("keydown", (event) => {
  if (event.key === "Tab") usingPointer = false;
  // A control keeps its own keys if the keyboard reached it. A click leaves them to the player.
  const space = event.key === " ";
  const keeps = space ? "button:not(#play, #pause), #raw, select, summary" : "select";
  const kept = (!usingPointer && event.target.matches(keeps))
    || (event.key.startsWith("Arrow") && event.target.matches("#speed, .arrays"));
  const name = space ? (timer === null ? "play" : "pause") : KEYS[event.key];
  if (!name || kept || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  if (!(space && event.repeat)) BUTTONS[name]();
});
for (const type of ["click", "change", "keyup"]) document.addEventListener(type, writeAddress);
addEventListener("hashchange", readAddress);
addEventListener("resize", balanceColumns);

readAddress();
