/** Joins the rehearsal as one device, and shows what it does. */

import { joinTask } from "task_builder";

const POLL_MILLISECONDS = 500;
const ANY_TASK = { totalEpsilon: Infinity, allowNoGuarantee: true };
// Each device of each rehearsal has an address of its own, and so a record of its own.
const STORAGE_NAME = `task_builder ${location.pathname}`;
const DOING = { training: "Training", evaluation: "Evaluating" };
const DID = { training: "trained", evaluation: "evaluated" };

const element = (id) => document.getElementById(id);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

function create(tag, ...children) {
  const created = document.createElement(tag);
  created.append(...children);
  return created;
}

function showStatus(state, text) {
  element("status").dataset.state = state;
  element("status").textContent = text;
}

function showProgress({ roundsDone, rounds, scores }) {
  element("rounds").textContent = `${roundsDone.toLocaleString("en")} of ${counted(rounds, "round")} done`;
  Object.assign(element("progress"), { max: rounds, value: roundsDone });
  element("scores").replaceChildren(
    ...scores.map(([name, value]) => create("div", create("dt", name), create("dd", value.toPrecision(4)))),
  );
}

let began = 0;

function showEvent({ type, phase, round, taken, reason }) {
  if (type === "working") {
    began = performance.now();
    showStatus("working", `${DOING[phase]} in round ${round}`);
  } else if (type === "result") {
    const took = `${Math.round(performance.now() - began).toLocaleString("en")} ms`;
    const outcome = taken ? "sent" : "too late to count";
    element("results").prepend(
      create("li", create("span", `Round ${round}: ${DID[phase]}, ${outcome}`), create("span", took)),
    );
  } else if (type === "problem") {
    element("results").prepend(create("li", create("span", `In ${phase}, ${reason}`)));
  } else if (type === "declined") {
    element("results").prepend(create("li", create("span", `Round ${round}: declined, since ${reason}`)));
  } else if (type === "retrying") {
    showStatus("waiting", `Trying again: ${reason}`);
  } else {
    showStatus("waiting", "Waiting to be invited");
  }
}

/** Calls `onOpen` once the leaves listen. Returns when the page's server has gone, as it does at the end. */
async function followProgress(onOpen) {
  for (let isOpen = false; ; await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS))) {
    const progress = await fetch("../progress")
      .then((response) => response.json())
      .catch(() => undefined);
    if (progress === undefined) return;
    if (progress === null) continue;
    showProgress(progress);
    if (!isOpen) onOpen();
    isOpen = true;
  }
}

/** An id of an IntegerLookup may have more digits than a number keeps. */
function exactly(_, value, context) {
  return Number.isSafeInteger(value) || !/^-?\d+$/.test(context?.source) ? value : BigInt(context.source);
}

const { client, ...options } = JSON.parse(await (await fetch("take", { method: "POST" })).text(), exactly);
const examples = counted(Object.values(options.examples)[0].length, "example");
element("holding").textContent = `This tab is a device with the ${examples} of the client “${client}”.`;
showStatus("waiting", "Waiting for the job to start");

const ending = new AbortController();
let hasOutcome = false;

async function takePart() {
  try {
    await joinTask({
      ...options,
      limits: ANY_TASK,
      storageName: STORAGE_NAME,
      signal: ending.signal,
      onEvent: showEvent,
    });
    showStatus("done", "The task is done");
    indexedDB.deleteDatabase(STORAGE_NAME);
  } catch (failure) {
    if (ending.signal.aborted) return;
    showStatus("failed", `This device stopped: ${failure.message}`);
  }
  hasOutcome = true;
}

await followProgress(takePart);
ending.abort();
if (!hasOutcome) showStatus("waiting", "The rehearsal has ended");
