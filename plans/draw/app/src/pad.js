/** A square to draw on, with a pointer or with keys. Its strokes are lists of [x, y], from 0 to 1. */

const STEP = 0.08;
const START = [0.5, 0.18];
const MOVES = {
  ArrowLeft: [-1, 0],
  ArrowRight: [1, 0],
  ArrowUp: [0, -1],
  ArrowDown: [0, 1],
  // As on a numeric keypad, for those who cannot hold two keys.
  Home: [-1, -1],
  PageUp: [1, -1],
  End: [-1, 1],
  PageDown: [1, 1],
};

const within = (value, least, most) => Math.min(Math.max(value, least), most);

/** For an SVG path. A stroke of one point is a dot. */
export const pathOf = (strokes) => strokes.map((stroke) => `M${stroke[0]}L${stroke.join(" ")}`).join("");

export class Pad {
  strokes = [];
  #element;
  #listeners;
  #pen = START;
  #isDown = false;
  #pointer = null;
  #held = new Set();

  /** `onChange` is told of each change of the ink, and `onPen` whether a key has put the pen down. */
  constructor(element, listeners) {
    this.#element = element;
    this.#listeners = listeners;
    element.addEventListener("pointerdown", (event) => {
      if (!event.isPrimary || event.button !== 0) return;
      element.setPointerCapture((this.#pointer = event.pointerId));
      element.classList.remove("keyed");
      this.#pen = this.#placeOf(event);
      this.#lower();
    });
    element.addEventListener("pointermove", (event) => {
      if (event.pointerId === this.#pointer) this.#moveTo(this.#placeOf(event));
    });
    for (const type of ["pointerup", "pointercancel"]) {
      element.addEventListener(type, (event) => event.pointerId === this.#pointer && this.#lift());
    }
    element.addEventListener("keydown", (event) => this.#press(event));
    element.addEventListener("keyup", (event) => this.#held.delete(event.key));
    element.addEventListener("blur", () => {
      this.#held.clear();
      this.#lift();
    });
    this.#show();
  }

  clear() {
    this.strokes = [];
    this.#pen = START;
    this.#lift();
    this.#listeners.onChange();
  }

  #placeOf({ clientX, clientY }) {
    const { left, top, width, height } = this.#element.getBoundingClientRect();
    return [within((clientX - left) / width, 0, 1), within((clientY - top) / height, 0, 1)];
  }

  #press(event) {
    const { key } = event;
    if (event.ctrlKey || event.altKey || event.metaKey) return;
    if (Object.hasOwn(MOVES, key)) {
      this.#held.add(key);
      const along = (axis) => Math.sign([...this.#held].reduce((sum, each) => sum + MOVES[each][axis], 0));
      this.#moveTo(this.#pen.map((value, axis) => within(value + STEP * along(axis), 0.05, 0.95)));
    } else if (key === " " || key === "Enter") {
      if (!event.repeat) {
        if (this.#isDown) this.#lift();
        else this.#lower();
        this.#listeners.onPen(this.#isDown);
      }
    } else if (["Escape", "Backspace", "Delete"].includes(key)) {
      this.clear();
    } else {
      return;
    }
    this.#element.classList.add("keyed");
    event.preventDefault();
  }

  #lower() {
    this.#isDown = true;
    this.strokes.push([]);
    this.#moveTo(this.#pen);
  }

  #lift() {
    this.#isDown = false;
    this.#pointer = null;
    this.#show();
  }

  #moveTo(place) {
    this.#pen = place;
    if (this.#isDown) {
      this.strokes.at(-1).push(place);
      this.#listeners.onChange();
    }
    this.#show();
  }

  #show() {
    const pen = this.#element.querySelector("circle");
    pen.setAttribute("cx", this.#pen[0]);
    pen.setAttribute("cy", this.#pen[1]);
    this.#element.querySelector("path").setAttribute("d", pathOf(this.strokes));
    this.#element.classList.toggle("down", this.#isDown);
    this.#element.classList.toggle("inked", this.strokes.length > 0);
  }
}
