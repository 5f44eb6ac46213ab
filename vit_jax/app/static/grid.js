// A grid of any number of images, with a selection. Only the rows in view are in the document.

import { element } from "./shared.js";

const [LEAST_WIDTH, CAPTION] = [132, 22];

export class Grid {
  ids = [];
  selected = new Set();
  cursor = 0; // An index into `ids`, as is the anchor from which shift selects.
  isSpent = false; // Whether the selection has been used, so that the next press starts another.
  #anchor = 0;
  #mayBeUnseen = false; // Whether the user knows that the selection goes beyond what is in sight.
  #cells = new Map(); // By index.
  #painting = null; // Whether a drag selects or deselects.

  // `fill(cells)` gives these [id, element] pairs their content. `changed()` follows the selection.
  constructor(root, fill, changed) {
    Object.assign(this, { root, fill, changed, spacer: element("div") });
    root.append(this.spacer);
    root.addEventListener("scroll", () => this.draw(), { passive: true });
    new ResizeObserver(() => this.draw()).observe(root);
    root.addEventListener("pointerdown", (event) => {
      this.#painting = null;
      if (event.button === 0 && event.pointerType === "mouse") this.#press(event);
    });
    // A finger's press may be the start of a scroll.
    root.addEventListener("click", (event) => event.pointerType === "touch" && this.#press(event));
    root.addEventListener("pointerover", (event) => {
      const index = this.indexAt(event);
      if (event.buttons === 1 && event.pointerType === "mouse" && this.#painting !== null && index >= 0) this.#mark(index, index, this.#painting);
    });
  }

  show(ids) {
    for (const cell of this.#cells.values()) cell.remove();
    this.#cells.clear();
    this.ids = ids;
    this.cursor = this.#anchor = this.root.scrollTop = 0;
    this.selectAll(false);
  }

  // Puts the cursor on the first of these images, and selects them if they are several.
  turnTo(ids) {
    const wanted = new Set(ids);
    this.selectAll(false);
    if (wanted.size > 1) this.selected = wanted;
    this.moveTo(this.ids.findIndex((id) => wanted.has(id)));
    this.changed();
  }

  // What an action applies to: the selection, or else the image under the keyboard's cursor.
  get targets() {
    return this.selected.size ? [...this.selected] : this.ids.slice(this.cursor, this.cursor + 1);
  }

  // Returns how many targets the user may have forgotten, being out of sight, and shows the first
  // of them if no other is in sight. Asked again, it returns 0, since the user has then been told.
  revealTargets() {
    const targets = new Set(this.targets);
    const indices = this.ids.flatMap((id, index) => (targets.has(id) ? [index] : []));
    const unseen = indices.filter((index) => !this.#isInSight(index));
    const isNoneInSight = unseen.length > 0 && unseen.length === indices.length;
    if (isNoneInSight) this.moveTo(unseen[0]);
    else if (this.#mayBeUnseen) return 0;
    this.#mayBeUnseen = unseen.length > 0;
    return unseen.length;
  }

  #isInSight(index) {
    const { scrollTop, clientHeight } = this.root;
    const top = Math.floor(index / this.columns) * this.height;
    const least = this.height / 4; // A thinner strip of an image cannot be made out.
    return top + this.height - least > scrollTop && top + least < scrollTop + clientHeight;
  }

  get shown() {
    return [...this.#cells].map(([index, cell]) => [this.ids[index], cell]);
  }

  indexAt({ target }) {
    return Number(target.closest(".cell")?.dataset.index ?? -1);
  }

  selectAll(on) {
    this.selected = new Set(on ? this.ids : []);
    this.isSpent = false;
    this.#mayBeUnseen = on;
    this.draw();
    this.changed();
  }

  // Says whether the key was the grid's.
  key({ key, shiftKey }) {
    const page = this.columns * Math.max(1, Math.floor(this.root.clientHeight / this.height));
    const moves = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -this.columns, ArrowDown: this.columns };
    const move = { ...moves, PageUp: -page, PageDown: page, Home: -Infinity, End: Infinity }[key];
    if (!this.ids.length || (!move && key !== " ")) return false;
    this.#startAfresh();
    if (move) this.moveTo(this.cursor + move, shiftKey);
    else this.#mark((this.#anchor = this.cursor), this.cursor, !this.selected.has(this.ids[this.cursor]));
    return true;
  }

  moveTo(index, selecting = false) {
    index = Math.max(0, Math.min(index, this.ids.length - 1));
    const top = Math.floor(index / this.columns) * this.height;
    this.root.scrollTop = Math.min(top, Math.max(this.root.scrollTop, top + this.height - this.root.clientHeight));
    if (selecting) return this.#mark(this.cursor, index, true);
    this.cursor = this.#anchor = index;
    this.draw();
  }

  #startAfresh() {
    if (this.isSpent) this.selectAll(false);
  }

  #press(event) {
    const index = this.indexAt(event);
    if (index < 0) return;
    this.#startAfresh();
    this.#painting = event.shiftKey || !this.selected.has(this.ids[index]);
    this.#mark(event.shiftKey ? this.#anchor : (this.#anchor = index), index, this.#painting);
  }

  #mark(from, to, on) {
    if (on) this.#mayBeUnseen = from !== to; // A range is chosen with all that lies within it.
    for (const id of this.ids.slice(Math.min(from, to), Math.max(from, to) + 1)) this.selected[on ? "add" : "delete"](id);
    this.cursor = to;
    this.draw();
    this.changed();
  }

  draw() {
    const { clientWidth, clientHeight, scrollTop } = this.root;
    if (!clientWidth) return;
    this.columns = Math.max(3, Math.floor(clientWidth / LEAST_WIDTH));
    const width = Math.floor(clientWidth / this.columns);
    this.height = width + CAPTION;
    this.spacer.style.height = `${Math.ceil(this.ids.length / this.columns) * this.height}px`;
    const first = Math.max(0, Math.floor(scrollTop / this.height) - 1) * this.columns;
    const end = Math.min(this.ids.length, (Math.ceil((scrollTop + clientHeight) / this.height) + 1) * this.columns);

    for (const [index, cell] of this.#cells) {
      if (index >= first && index < end) continue;
      cell.firstChild.removeAttribute("src"); // That stops its download.
      cell.remove();
      this.#cells.delete(index);
    }
    const added = [];
    for (let index = first; index < end; index++) {
      if (!this.#cells.has(index)) {
        const cell = element("div", { className: "cell", id: `cell-${index}`, role: "option" }, element("img", { alt: "" }), element("div"));
        cell.dataset.index = index;
        this.#cells.set(index, this.root.appendChild(cell));
        added.push([this.ids[index], cell]);
      }
      const cell = this.#cells.get(index);
      cell.style.width = `${width}px`;
      cell.style.translate = `${(index % this.columns) * width}px ${Math.floor(index / this.columns) * this.height}px`;
      cell.ariaSelected = String(this.selected.has(this.ids[index]));
      cell.classList.toggle("cursor", index === this.cursor);
    }
    this.root.setAttribute("aria-activedescendant", `cell-${this.cursor}`);
    if (added.length) this.fill(added);
  }
}
