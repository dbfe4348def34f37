/** Every use of task_builder is in this file. */

import { Device } from "task_builder";

import { Pad } from "./pad.js";
import { SIDE, toPixels } from "./pixels.js";
import * as view from "./view.js";
import { DIGITS, element, say } from "./view.js";

const BLANK = new Array(SIDE * SIDE).fill(0);
const MOST_SHOWN = 20;

const pad = new Pad(element("pad"), {
  onChange: () => guess(),
  onPen: (isDown) => say("pen", isDown ? "Pen down" : "Pen up"),
});
const joined = new Set(); // Rounds, during this visit.
let drawings = []; // The newest of this visit. The device's store gives none back.
let round = null; // Of the model.
let activity = "";
let task, device;

function showTrouble(failure) {
  say("trouble", `Something went wrong: ${failure.message}`);
}

/** Runs one call at a time. Calls that come meanwhile become one more, which sees the newest state. */
function oneAtATime(work) {
  let [isRunning, isStale] = [false, false];
  return async () => {
    isStale = true;
    if (isRunning || !device) return;
    isRunning = true;
    while (isStale) {
      isStale = false;
      await work().catch(showTrouble);
    }
    isRunning = false;
  };
}

/** Null until the model has had a round. */
async function predict(pixels) {
  return round ? device.predict({ x: pixels }) : null;
}

const guess = oneAtATime(async () => {
  const pixels = pad.strokes.length ? toPixels(pad.strokes) : BLANK;
  view.showSeen(pixels);
  if (pixels === BLANK) return view.showGuess(null, "Waiting for your digit.");
  view.showGuess(await predict(pixels), "No idea yet. It has had no lesson.");
});

const showKept = oneAtATime(async () => {
  for (const drawing of drawings) drawing.guess = (await predict(drawing.pixels))?.className;
  view.showKept(await device.countExamples(), drawings);
});

/** The model is linear, so its answer to one lit pixel is that pixel's weight. */
const showLearnt = oneAtATime(async () => {
  const images = [BLANK, ...BLANK.map((_, lit) => BLANK.map((_, pixel) => Number(pixel === lit)))];
  const [blank, ...lit] = await Promise.all(images.map(predict));
  view.showLearnt(
    DIGITS.map((_, digit) => lit.map((each) => (blank ? each.values[digit] - blank.values[digit] : 0))),
  );
});

const showHelping = oneAtATime(async () => {
  const agreed = (element("consent").checked = await device.hasConsent());
  view.showRounds(round, task.rounds, joined);
  view.showSpending(await device.spending(), task.epsilon);
  if (round >= task.rounds) say("activity", "Training is over. The finished model is yours to play with.");
  else if (!agreed) say("activity", "You are only watching. No change is sent.");
  else say("activity", activity || "Waiting to be invited to a round.");
});

function onEvent(event) {
  if (event.type === "model") {
    round = event.round;
    say("trouble", "");
    for (const show of [guess, showKept, showLearnt]) show();
  } else if (event.type === "working") {
    activity = `Training on your drawings for round ${event.round}.`;
  } else if (event.type === "problem" && event.sendsZeros) {
    // The device joins whatever it holds, since staying away would tell the server something.
    activity = event.usable || event.misfits ? event.reason : "With no drawings, you send zeros. Keep a few!";
  } else if (event.type === "result") {
    if (event.taken) joined.add(event.round);
    if (!event.taken) activity = `Your change came too late for round ${event.round}.`;
    else if (activity.startsWith("Training")) activity = `You helped in round ${event.round}. Thank you!`;
  } else if (event.type === "declined" || event.type === "refused") {
    activity = `This browser stays out: ${event.reason}`;
  } else if (event.type === "retrying") {
    activity = `Trying again: ${event.reason}`;
  } else if (event.type === "failed") {
    showTrouble({ message: event.reason });
  }
  showHelping();
}

async function keep(label) {
  const { strokes } = pad;
  if (!strokes.length) return say("kept", "Draw a digit first.");
  const pixels = toPixels(strokes);
  pad.clear();
  await device.addExample({ x: pixels, y: label });
  drawings = [{ strokes, pixels, label }, ...drawings].slice(0, MOST_SHOWN);
  showKept();
}

async function setConsent(agreed) {
  activity = "";
  await device.setConsent(agreed);
  showHelping();
}

async function erase() {
  await device.erase();
  drawings = [];
  pad.clear();
  say("erased", "Erased. Only the record of what was spent stays, so that the limit holds.");
  showKept();
  showHelping();
}

/** `build_task rehearse --app` gives these. A real app knows its server, and gets a token from its own sign-in. */
async function readTask() {
  const response = await fetch("rehearsal.json");
  if (!response.ok) throw new Error("open this page at the address that `make app` prints");
  return response.json();
}

async function start() {
  view.setUp((digit) => keep(digit).catch(showTrouble));
  task = await readTask();
  // A real app ships its keyholderKeys. A rehearsal makes its own keyholder, if the task has secure aggregation.
  const { url, populationName, token, keyholderKeys } = task;
  const limits = { totalEpsilon: 10 };
  // A model a second is for watching. The default, one an hour, suits a real app.
  device = new Device({ url, populationName, token, keyholderKeys, limits, modelSeconds: 1, onEvent });

  element("clear").onclick = () => pad.clear();
  element("consent").onchange = ({ target }) => setConsent(target.checked).catch(showTrouble);
  element("erase").onclick = () => erase().catch(showTrouble);
  element("pad").addEventListener("keydown", ({ key, ctrlKey, altKey, metaKey }) => {
    if (DIGITS.includes(key) && !(ctrlKey || altKey || metaKey)) keep(key).catch(showTrouble);
  });
  element("consent").disabled = element("erase").disabled = false;
  for (const show of [guess, showKept, showHelping]) show();
}

start().catch(showTrouble);
