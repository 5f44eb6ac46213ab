// The page of `label`. The server holds every label, and the page shows only what it has confirmed.

import { Grid } from "./grid.js";
import { byId, count, element, request, showProblem } from "./shared.js";

let state = await firstState();
const { start } = state;
let view = { kind: "next" }; // It is also the address's fragment, for Back and reload.
let finding = null;
const finished = new Set(); // The images of this batch that have had a label.
const shownSuggestions = new Map(); // By image, the suggestion that was last drawn on it.
let queue = Promise.resolve(); // Actions run one after another, in the order of the keys.
let unsent = 0; // How many of them have yet to be saved.
let isUndoing = false;
const heldKeys = []; // Keys that came during an undo, and are meant for the image that it returns to.
let unreachable = ""; // Why the last request for the state failed.

const post = (path, body) =>
  request(path, { method: "POST", body: JSON.stringify(body), headers: { "Content-Type": "application/json", "X-Start": start } });
const imageUrl = (id, side = 256) => `image/${start}/${id}?side=${side}`;
const percent = (value) => `${Math.floor(100 * value)}%`;
const named = (label) => label.replaceAll(";", ", ") || "none of these";

// Lists that outlast a reload of this tab.
const stored = (key) => JSON.parse(sessionStorage.getItem(key) ?? "[]");
const store = (key, list) => sessionStorage.setItem(key, JSON.stringify(list.slice(-200)));
const UNDOS = `undos of ${start}`;

async function firstState() {
  for (;;) {
    try {
      return await request("api/state");
    } catch (error) {
      showProblem(error.message);
      await new Promise((resolve) => setTimeout(resolve, 2000));
    }
  }
}

function showStatus(text, { asks = false } = {}) {
  byId("status").textContent = text;
  byId("status").classList.toggle("asks", asks);
}

// The grid.

let fillTimer;
const grid = new Grid(byId("grid"), () => (fillTimer ??= setTimeout(() => fillCells(false).catch(report), 40)), showTools);

// It runs a moment after cells appear, so those that are only scrolled past ask for nothing.
async function fillCells(all) {
  fillTimer = undefined;
  const cells = grid.shown.filter(([, cell]) => all || !cell.title);
  const found = cells.length ? await post("api/images", cells.map(([id]) => id)) : [];
  found.forEach((image, n) => {
    const [id, cell] = cells[n];
    const isMissing = image.missing && image.status !== "removed";
    if (image.status) finished.add(id);
    shownSuggestions.set(id, image.suggestion);
    cell.lastChild.className = isMissing ? "missing" : image.status;
    cell.lastChild.textContent = captionOf(image);
    // The image is asked for only now, once the server has looked for renamed files.
    const thumbnail = cell.firstChild;
    const isLoadedOrLoading = thumbnail.src && (thumbnail.naturalWidth || !thumbnail.complete);
    if (cell.isConnected && !image.missing && !isLoadedOrLoading) thumbnail.src = imageUrl(id);
    thumbnail.alt = image.missing ? `${image.name} is missing` : "";
    cell.title = [image.name, image.error ?? captionOf(image)].filter(Boolean).join(": ");
  });
}

function captionOf({ label, status, accepted, suggestion, error }) {
  const unconfirmed = accepted.split(";");
  if (status === "removed") return "removed";
  if (status === "none") return "none of these";
  if (status) return label.split(";").map((name) => (unconfirmed.includes(name) ? `${name} (accepted)` : name)).join(", ");
  if (error) return "cannot be read";
  return suggestion === null || view.kind === "next" ? "" : `${named(suggestion)}?`;
}

const VIEWS = {
  next: () => ["Worth labelling next", `Select images, and press a ${state.tags ? "tag or its key. N brings the next ones." : "class or its key. The next ones come when these are done."}`],
  all: () => ["All images", ""],
  status: ({ name }) => [{ "": "Unlabelled", none: "None of these", removed: "Removed", accepted: "Accepted suggestions" }[name], name === "removed" ? "Training leaves these out. Their files are untouched." : ""],
  class: ({ name }) => [name, "To correct an image, select it and press its right class."],
  suggested: ({ name }) => [`Suggested: ${named(name)}`, name ? "The surest come first. Select all, or shift-click the last right one. Deselect the wrong ones, and accept." : "Label those that do have a class. The others may stay blank."],
  like: () => ["Similar images", "The most alike come first."],
  text: ({ name }) => [`Like “${name}”`, "The most alike come first."],
  missing: () => ["Missing", "These files are gone. Put them back, under any name, or remove the images so that training can run."],
  unreadable: () => ["Cannot be read", "Point at one for the cause."],
  audit: () => ["The audit's findings", "These are suspicions, so look before you agree. No file is changed."],
};

function openView(to) {
  const fragment = `#${new URLSearchParams(to)}`;
  if (location.hash !== fragment) history.pushState(null, "", fragment);
  return load();
}

// A view opens after the actions that came before it. Otherwise a slow undo would leave it again.
const go = (to) => later(() => openView(to));

async function load() {
  view = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  if (!Object.hasOwn(VIEWS, view.kind ?? "")) view = { kind: state.statuses[""] ? "next" : "all" };
  view.name ??= "";
  [byId("title").textContent, byId("hint").textContent] = VIEWS[view.kind](view);
  const isAudit = view.kind === "audit";
  [byId("finding").hidden, byId("grid").hidden, byId("tools").hidden] = [!isAudit, isAudit, isAudit];
  grid.show([]);
  finished.clear();
  shownSuggestions.clear();
  if (isAudit) await showFinding();
  else grid.show(await request(`api/view?${new URLSearchParams(view)}`));
  const isWaiting = view.kind === "next" && state.doing === "features";
  byId("empty").hidden = isAudit || grid.ids.length > 0;
  byId("empty").textContent = isWaiting ? "The first features are on their way. All the other views work meanwhile." : "There are no such images.";
  if (document.activeElement.tagName !== "INPUT") byId("grid").focus();
  showState();
}

// The audit's queue.

async function showFinding() {
  const [next] = await request("api/findings");
  if (!next) {
    finding = null;
    return showEndOfAudit();
  }
  const { id, other_id: other } = next;
  const figures = (await post("api/images", other === null ? [id] : [id, other])).map((image) =>
    element("figure", {}, element("img", { src: imageUrl(image.id, 768), alt: "" }), element("figcaption", {}, [image.name, image.label].filter(Boolean).join(": "))),
  );
  const [question, ...answers] = questionOf(next);
  const buttons = answers.map(({ text, key }) => element("button", { onclick: ({ detail }) => detail < 2 && settle(key) }, `${text} `, element("kbd", {}, key)));
  const tools = element("div", { className: "tools" }, ...buttons, next.kind === "label" ? "or press another class" : "");
  byId("finding").replaceChildren(element("p", {}, question), tools, ...figures);
  finding = { ...next, answers }; // Only now can a key mean this finding.
}

// Returns a finding's question, and then its answers. `to` is the label that an answer agrees to.
function questionOf({ kind, label, suggestion, sure, other_label: otherLabel, unclear }) {
  const keep = (text) => ({ text, key: "K", agree: false });
  const agree = (text, key, to = "") => ({ text, key, agree: true, to });
  if (kind === "outlier") return ["This is like no other image.", agree("Remove it", "Y"), keep("Keep it")];
  if (kind === "label") {
    const question = `This is labelled ${label}, but ${sure ? "looks" : "perhaps looks more"} like ${suggestion}.`;
    return [question, agree(`It is ${suggestion}`, "Y", suggestion), keep(`Keep ${label}`)];
  }
  if (!label || !otherLabel || label === otherLabel) {
    return ["The first image is a copy of the second.", agree("Remove the copy", "Y", otherLabel || label), keep("Keep both")];
  }
  const advice = unclear ? "Which is right?" : `They look like ${named(otherLabel)}.`;
  return [
    `These are copies with different labels. ${advice} The first is then removed.`,
    agree(`It is ${named(label)}`, "A", label),
    agree(`It is ${named(otherLabel)}`, unclear ? "B" : "Y", otherLabel),
    keep("Keep both"),
  ];
}

function showEndOfAudit() {
  const { doing, findings, not_checked: notChecked, labels_since_audit: newLabels, problem } = state;
  if (doing) return byId("finding").replaceChildren(element("p", {}, "The audit can run once the features are known, and takes a moment."));
  const gaps = Object.entries(notChecked).map(([kind, why]) => `The ${kind}s were not checked, since ${why}.`);
  if (newLabels) gaps.push(`${count(newLabels)} label(s) were given after the audit, and have not been checked.`);
  if (problem) gaps.push(`The audit could not run. ${problem}`);
  if (findings === null && !problem) gaps.push("Nothing has been audited yet.");
  const lines = gaps.length ? gaps : ["Nothing is left to settle."];
  const again = element("button", { onclick: () => later(() => post("api/audit").then(refresh).then(showFinding)) }, "Audit the labels as they are now");
  byId("finding").replaceChildren(...lines.map((line) => element("p", {}, line)), again);
}

function settle(key) {
  const { agree, to } = finding?.answers.find((answer) => answer.key === key) ?? {};
  if (agree !== undefined) act({ do: "settle", name: finding.kind, ids: taken(), agree, to }, "Settled");
}

// The side bar, and the tools.

function entry(to, text, number, key = "") {
  const button = element("button", { onclick: () => go(to) }, element("span", { title: text }, text), key && element("kbd", {}, key), number === null ? "" : element("small", {}, count(number)));
  button.ariaCurrent = String(view.kind === to.kind && view.name === (to.name ?? ""));
  return element("div", { className: "entry" }, button);
}

// A list is rebuilt only when it has changed, which keeps the keyboard's focus and a click under way.
function setList(id, entries) {
  const list = element("div", {}, ...entries);
  if (list.innerHTML !== byId(id).innerHTML) byId(id).replaceChildren(...list.childNodes);
}

function showState() {
  const { statuses, classes, suggestions, accuracy, images, features, doing } = state;
  const own = (statuses.labelled ?? 0) + (statuses.none ?? 0);
  byId("totals").textContent = `${count(own)} of ${count(images)} labelled by you, and ${count(statuses.accepted ?? 0)} accepted, in ${state.out}`;
  byId("working").hidden = !doing && !state.problem;
  Object.assign(byId("progress"), { max: images, value: features });
  byId("doing").textContent = state.problem || (doing === "audit" ? "Auditing the labels…" : `Features of ${count(features)} of ${count(images)} images`);
  showProblem(unreachable || (state.file_problem && `Nothing can be saved until the file is corrected. ${state.file_problem}`));
  showNotices();
  byId("search").hidden = !state.reads_text;
  byId("kind").textContent = state.tags ? "Tags" : "Classes";

  const byStatus = ["", "accepted", "none", "removed"].filter((name) => statuses[name]).map((name) => ({ kind: "status", name }));
  setList("views", [
    entry({ kind: "next" }, "Label next", null, "N"),
    entry({ kind: "all" }, "All images", images),
    ...byStatus.map((to) => entry(to, VIEWS.status(to)[0], statuses[to.name])),
    entry({ kind: "audit" }, "Audit", state.findings || null),
    ...(state.missing ? [entry({ kind: "missing" }, "Missing", state.missing)] : []),
    ...(state.unreadable ? [entry({ kind: "unreadable" }, "Cannot be read", state.unreadable)] : []),
  ]);
  setList("classes", classes.map(([name, size], n) => {
    const apply = element("button", { onclick: ({ detail }) => detail < 2 && labelOrShow(name), title: `Label the selection: ${name}` }, element("kbd", {}, n < 9 ? n + 1 : ""), element("span", {}, name));
    const show = element("button", { className: "count", onclick: () => go({ kind: "class", name }), title: `Show or rename: ${name}` }, count(size));
    show.ariaCurrent = String(view.kind === "class" && view.name === name);
    const takeOff = element("button", { onclick: () => grid.selected.size && unlabel(name), title: `Take off the selection: ${name}` }, "−");
    return element("div", { className: "entry" }, apply, state.tags ? takeOff : "", show);
  }));
  setList("names", classes.map(([value]) => element("option", { value })));
  setList("suggestions", suggestions.map(([name, size]) => entry({ kind: "suggested", name }, named(name), size)));
  byId("accuracy").textContent = accuracy
    ? `About ${percent(accuracy)} of these are right, if you have found every class. Such an estimate is often a few points too low.`
    : suggestions.length ? "How good they are can be told from 100 labels on." : statuses[""] ? "They come once two classes have a label." : "No image is left.";
  showTools();
}

// Changes from outside the page, and changes that were not saved, stay in view until they are closed.
function showNotices() {
  const closed = stored("closed notices");
  const open = [...stored("failures"), ...state.notices].filter(({ id }) => !closed.includes(id));
  setList("notices", open.map(({ id, text, undo: ticket, isFailure }) => {
    const close = () => {
      store("closed notices", [...stored("closed notices"), id]);
      store("failures", stored("failures").filter((failure) => failure.id !== id));
      showNotices();
    };
    const undoEdit = () => later(() => post(`api/undo/${ticket}`).then(close).then(refresh));
    const buttons = [ticket ? element("button", { onclick: undoEdit }, "Undo the edit") : "", element("button", { onclick: close }, "Close")];
    return element("div", { className: isFailure ? "problem" : "note", id: `notice-${id}` }, element("p", {}, text), ...buttons);
  }));
}

function showTools() {
  const { size } = grid.selected;
  byId("all").textContent = size ? `Deselect ${count(size)}` : "Select all";
  byId("accept").hidden = view.kind !== "suggested" || !view.name;
  byId("restore").hidden = view.kind !== "status" || view.name !== "removed";
  byId("remove").hidden = !byId("restore").hidden;
  byId("rename").hidden = view.kind !== "class";
  byId("delete").hidden = view.kind !== "class" || grid.ids.length > 0;
  for (const id of ["accept", "none", "clear", "remove", "restore", "similar"]) byId(id).disabled = !size;
  byId("undo").disabled = !stored(UNDOS).length;
}

// Actions.

const report = (error) => showStatus(error.message, { asks: true });

function later(work) {
  queue = queue.then(work).catch(report);
}

async function refresh() {
  const before = state;
  const now = await request("api/state");
  if (now.start !== start) return location.reload();
  state = now;
  unreachable = "";
  showState();
  if (now.version === before.version && now.doing === before.doing) return;
  if (view.kind === "audit") await showFinding();
  else if (view.kind === "next" && !grid.ids.length) await load();
  else await fillCells(true);
}

// Sends a change. Nothing is shown as done before it is saved.
function act(action, done, then = () => {}) {
  if (action.ids?.length === 0) return;
  const { hash } = location;
  const described = (ids) => (action.ids ? `${done}: ${count(ids.length)}` : done);
  unsent++;
  later(async () => {
    showStatus("Saving…");
    const saved = await post("api/do", action).catch((error) => fail(action, described(action.ids), error));
    unsent--;
    if (!saved) return view.kind === "audit" ? showFinding() : nextBatch();
    const text = described(saved.ids);
    store(UNDOS, [...stored(UNDOS), { ticket: saved.ticket, text, hash, images: saved.ids.length }]);
    const left = (action.selected ?? saved.ids.length) - saved.ids.length;
    showStatus(`Saved. ${text}${left ? `. The other ${count(left)} no longer had this suggestion.` : ""}`, { asks: left > 0 });
    if (unsent && action.ids) return; // The head takes a moment to learn, and saving comes first.
    await refresh();
    await then();
  });
}

function fail(action, text, error) {
  const failure = { id: `${Date.now()}-${stored("failures").length}`, text: `Not saved. ${text}. ${error.message}`, isFailure: true };
  store("failures", [...stored("failures"), failure]);
  action.ids?.forEach((id) => finished.delete(id));
  showStatus("Not saved.", { asks: true });
  showNotices();
}

const targets = () => (view.kind === "audit" ? [finding?.id ?? []].flat() : grid.targets);

// Gives the images that a press means. It moves on at once, since the next press may come before the save.
function taken({ stays = false } = {}) {
  const ids = targets();
  const hadSelection = grid.selected.size > 0;
  finding = null;
  if (view.kind === "audit") return ids;
  const unseen = grid.revealTargets();
  if (unseen) {
    showStatus(`Nothing was changed, since ${count(unseen)} of ${count(ids.length)} had scrolled out of sight. Press again to go ahead.`, { asks: true });
    return [];
  }
  grid.isSpent = stays;
  if (stays) return ids;
  grid.selectAll(false);
  if (view.kind === "next") {
    ids.forEach((id) => finished.add(id));
    const blank = grid.ids.flatMap((id, index) => (finished.has(id) ? [] : [index]));
    if (blank.length) grid.moveTo(blank.find((index) => index > grid.cursor) ?? blank[0]);
    else grid.cursor = grid.ids.length; // No key means any image until the next batch is there.
  } else if (!hadSelection) grid.moveTo(grid.cursor + 1);
  return ids;
}

// A finished batch gives way to the next.
const nextBatch = () => view.kind === "next" && grid.cursor === grid.ids.length && load();
const mark = (name, done) => act({ do: "mark", ids: taken({ stays: !name }), name }, done, nextBatch);

function label(name) {
  act({ do: "label", ids: taken({ stays: state.tags }), name }, name, nextBatch);
  byId("grid").focus();
}

function unlabel(name) {
  act({ do: "unlabel", ids: taken({ stays: true }), name }, `Took off ${name}`);
  byId("grid").focus();
}

// The head learns on while a view is open. An image that shows another suggestion by now stays blank.
function accept() {
  const { kind, name } = view;
  if (kind !== "suggested" || !name) return;
  const selected = taken();
  const ids = selected.filter((id) => !shownSuggestions.has(id) || shownSuggestions.get(id) === name);
  if (selected.length && !ids.length) showStatus(`Nothing was accepted, since ${named(name)} is no longer suggested there.`, { asks: true });
  act({ do: "accept", ids, name, selected: selected.length }, "Accepted", () => grid.selected.size || load());
}

// With nothing selected, a click on a class must not change an image that may be out of sight.
const labelOrShow = (name) => (grid.selected.size || view.kind === "audit" ? label(name) : go({ kind: "class", name }));

function undo() {
  if (isUndoing) return heldKeys.push({ key: "z", ctrlKey: true });
  isUndoing = true;
  later(() => undoLast().finally(() => {
    isUndoing = false;
    while (heldKeys.length && !isUndoing) press(heldKeys.shift());
  }));
}

// Undoes this tab's last change, and returns to its images, so that the next key corrects them.
async function undoLast() {
  const { ticket, text, hash, images } = stored(UNDOS).at(-1) ?? {};
  if (!ticket) return;
  const ids = await post(`api/undo/${ticket}`).catch((error) => {
    heldKeys.length = 0; // They were meant for an image that the cursor is not on.
    throw error;
  });
  store(UNDOS, stored(UNDOS).slice(0, -1));
  const left = images - ids.length;
  showStatus(`Undone. ${text}${left > 0 ? `, but for ${count(left)} that had changed since.` : ""}`, { asks: left > 0 });
  if (images && !ids.length) heldKeys.length = 0;
  ids.forEach((id) => finished.delete(id));
  await refresh();
  const isElsewhere = location.hash !== hash;
  if (isElsewhere) history.pushState(null, "", hash || "#");
  if (isElsewhere || view.kind === "suggested") await load();
  if (!images || !ids.length || view.kind === "audit") return;
  const listed = new Set(grid.ids);
  const absent = ids.filter((id) => !listed.has(id));
  if (absent.length) grid.show([...absent, ...grid.ids]);
  byId("empty").hidden = true;
  grid.turnTo(ids);
}

async function enlarge(id) {
  if (id === undefined) return;
  const [{ name }] = await post("api/images", [id]);
  [byId("large").firstChild.src, byId("large").lastChild.textContent] = [imageUrl(id, 1600), name];
  byId("large").showModal();
}

const commands = {
  all: () => grid.selectAll(!grid.selected.size),
  accept,
  none: () => mark("none", "None of these"),
  clear: () => mark("", "Cleared"),
  remove: () => mark("removed", "Removed"),
  restore: () => act({ do: "restore", ids: taken() }, "Brought back"),
  similar: () => targets().length && go({ kind: "like", like: targets()[0] }),
  rename: () => {
    const [{ name }, to] = [view, prompt("A new name. That of another class merges the two.", view.name)?.trim()];
    if (to && to !== name) act({ do: "rename_class", name, to }, `Renamed ${name}`, () => openView({ kind: "class", name: to }));
  },
  delete: () => act({ do: "delete_class", name: view.name }, `Deleted ${view.name}`, () => openView({ kind: "all" })),
  undo,
};
for (const [id, command] of Object.entries(commands)) {
  byId(id).onclick = ({ detail }) => {
    if (detail < 2 || id === "undo") command();
    byId("grid").focus();
  };
}

byId("new").onsubmit = (event) => {
  event.preventDefault();
  const [name, hasSelection] = [byId("name").value.trim(), grid.selected.size > 0];
  byId("name").value = "";
  if (state.classes.some(([known]) => known === name)) labelOrShow(name);
  else if (name) act({ do: "add_class", name }, `Added ${name}`, () => hasSelection && label(state.classes.at(-1)[0]));
};
byId("search").onsubmit = (event) => {
  event.preventDefault();
  if (byId("words").value.trim()) go({ kind: "text", name: byId("words").value });
};
byId("large").onclick = () => byId("large").close();
byId("grid").oncontextmenu = (event) => {
  if (grid.indexAt(event) < 0) return;
  event.preventDefault();
  enlarge(grid.ids[grid.indexAt(event)]).catch(report);
};

function commandOf({ key, code, shiftKey, ctrlKey, metaKey }) {
  if (ctrlKey || metaKey) return { a: () => grid.selectAll(true), z: undo }[key.toLowerCase()];
  const classOf = (digit) => state.classes[digit - 1]?.[0];
  if (/^[1-9]$/.test(key)) return classOf(key) && (() => label(classOf(key)));
  if (view.kind === "audit" && /^[ykab]$/i.test(key)) return () => settle(key.toUpperCase());
  const command = {
    0: commands.none,
    delete: commands.clear,
    backspace: commands.clear,
    enter: commands.accept,
    escape: () => grid.selectAll(false),
    "/": () => byId("name").focus(),
    n: () => go({ kind: "next" }),
    s: commands.similar,
    v: () => enlarge(targets()[0]).catch(report),
    x: commands.remove,
  }[key.toLowerCase()];
  const shiftedTag = state.tags && shiftKey && classOf(code.replace("Digit", ""));
  return command ?? (shiftedTag && (() => unlabel(shiftedTag)));
}

const isGridKey = ({ key }) => /^(Arrow|Page|Home$|End$| $)/.test(key) && view.kind !== "audit";

function press(event) {
  const command = commandOf(event);
  if (command) return event.repeat || command();
  byId("grid").focus();
  grid.key(event);
}

addEventListener("keydown", (event) => {
  const { key, target } = event;
  if (byId("large").open || event.altKey) return;
  if (target.tagName === "INPUT") return key === "Escape" && byId("grid").focus();
  if (["BUTTON", "SUMMARY"].includes(target.tagName) && [" ", "Enter"].includes(key)) return;
  if (!commandOf(event) && !isGridKey(event)) return;
  event.preventDefault();
  if (isUndoing) heldKeys.push(event);
  else press(event);
});
addEventListener("popstate", () => later(load));

// Another tab, a spreadsheet or the features may have changed something.
function poll() {
  later(() => refresh().catch((error) => {
    unreachable = error.message;
    showState();
  }));
  queue.then(() => setTimeout(poll, state.doing ? 700 : 2000));
}

later(load);
later(() => (document.body.dataset.ready = "true"));
poll();
