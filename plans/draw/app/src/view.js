/** All that changes on the page. Whatever comes from the server is set as text, and never as markup. */

import { pathOf } from "./pad.js";
import { SIDE } from "./pixels.js";

export const DIGITS = [..."0123456789"];
const FOR = [47, 98, 233];
const AGAINST = [233, 124, 38];

export const element = (id) => document.getElementById(id);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const short = (number) => number.toLocaleString("en", { maximumFractionDigits: 1 });

/** A screen reader would read out even a text that is set to what it was. */
export function say(id, text) {
  if (element(id).textContent !== text) element(id).textContent = text;
}

function create(tag, properties, ...children) {
  const created = Object.assign(document.createElement(tag), properties);
  created.append(...children);
  return created;
}

export function setUp(onLabel) {
  for (const digit of DIGITS) {
    const bar = create("span", { className: "bar" });
    const button = create("button", { type: "button", onclick: () => onLabel(digit) }, bar, digit);
    element("digits").append(button);
    element("learnt").append(create("div", {}, create("canvas", { width: SIDE, height: SIDE }), digit));
  }
}

/** Each value is from -1 to 1. */
function paint(canvas, values) {
  const colours = values.flatMap((value) => [...(value < 0 ? AGAINST : FOR), 255 * Math.abs(value)]);
  canvas.getContext("2d").putImageData(new ImageData(Uint8ClampedArray.from(colours), SIDE), 0, 0);
}

export const showSeen = (pixels) => paint(element("seen"), pixels);

/** With no prediction, `instead` says why. */
export function showGuess(prediction, instead) {
  [...element("digits").children].forEach((button, index) => {
    button.style.setProperty("--share", prediction?.probabilities[index] ?? 0);
    button.classList.toggle("likeliest", index === prediction?.classIndex);
  });
  element("guess").classList.toggle("known", Boolean(prediction));
  say("guess", prediction?.className ?? "?");
  if (!prediction) return say("verdict", instead);
  const { className, classIndex, probabilities } = prediction;
  const share = probabilities[classIndex];
  const opening = share > 0.75 ? "That is" : share > 0.45 ? "Probably" : "Perhaps";
  say(
    "verdict",
    `${opening} ${className === "8" ? "an" : "a"} ${className}.\n${Math.round(100 * share)}% sure.`,
  );
}

/** `drawings` are those of this visit, each with the model's newest `guess`. */
export function showKept(count, drawings) {
  const right = drawings.filter(({ label, guess }) => label === guess).length;
  const score = drawings.length ? ` It now reads ${right} of these ${drawings.length}.` : "";
  const none = "The bars show what it thinks. Pick the right digit, and the drawing is kept on this device.";
  say("kept", count ? `${counted(count, "drawing")} kept on this device.${score}` : none);
  element("gallery").replaceChildren(
    ...drawings.map(({ strokes, label, guess }) => {
      const picture = element("pad").querySelector("svg").cloneNode(true);
      picture.querySelector("circle").remove();
      picture.querySelector("path").setAttribute("d", pathOf(strokes));
      const isRight = label === guess;
      const badge = create("span", { className: "badge" }, isRight ? "✓" : `${guess ?? ""}?`);
      badge.setAttribute("aria-hidden", "true");
      const words = `Your ${label}, ${guess ? `read as ${guess}` : "not read yet"}`;
      const hidden = create("span", { className: "unseen" }, words);
      return create("li", { className: isRight ? "right" : "wrong", title: words }, picture, badge, hidden);
    }),
  );
}

export function showRounds(done, rounds, joined) {
  say("round", done === null ? "Starting" : `${done} of ${rounds}`);
  const classOf = (round) => {
    if (joined.has(round)) return "joined";
    return round <= done ? "done" : round - 1 === done ? "open" : "";
  };
  const marks = Array.from({ length: rounds }, (_, index) => create("i", { className: classOf(index + 1) }));
  element("rounds").replaceChildren(...marks);
}

export function showSpending({ epsilon, totalEpsilon, tasks }, taskEpsilon) {
  const joined = tasks.reduce((sum, task) => sum + task.roundsJoined, 0);
  say("spent", `ε = ${short(epsilon)} of ${short(totalEpsilon)}`);
  element("meter").style.setProperty("--share", Math.min(epsilon / totalEpsilon, 1));
  const price = taskEpsilon === null ? "" : ` This task costs ε = ${short(taskEpsilon)}, for all its rounds.`;
  const state = joined
    ? `You joined ${counted(joined, "round")}. The task counts in full from the first, so more cost nothing.`
    : `ε limits what the model can reveal about you; less is safer.${price}`;
  say("cost", `${state} This browser refuses to go past ${short(totalEpsilon)}.`);
}

/** `weights` has, for each digit, how much ink in each pixel adds to its score. */
export function showLearnt(weights) {
  const largest = Math.max(...weights.flat().map(Math.abs)) || 1;
  element("learnt")
    .querySelectorAll("canvas")
    .forEach((canvas, digit) =>
      paint(
        canvas,
        weights[digit].map((weight) => (1.4 * weight) / largest),
      ),
    );
}
