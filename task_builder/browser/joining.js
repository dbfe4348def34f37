/** Takes part in a task that an edge job serves: poll, train, report, and carry on after a lost connection. */

import { DeviceClient } from "./client.js";
import { Connection, Interrupted } from "./connection.js";
import { DeviceError, messageOf } from "./errors.js";
import { readExamples } from "./examples.js";
import { readManifest } from "./manifest.js";

/** @import { Token } from "./connection.js" */
/** @import { Examples } from "./examples.js" */
/** @import { Manifest } from "./manifest.js" */

const PHASES = ["training", "evaluation"];
const LONGEST_BACKOFF = 60;
const LONGEST_WAIT = 3600;

/**
 * @typedef {{type: "joined", phases: string[]}
 *   | {type: "waiting" | "retrying", seconds: number, reason: string}
 *   | {type: "working", phase: string, round: number}
 *   | {type: "problem", phase: string, reason: string}
 *   | {type: "result", phase: string, round: number, taken: boolean}} TaskEvent
 */

/**
 * @typedef {object} JoinOptions
 * @property {string | URL} url Of the task's leaves, or of the load balancer in front of them.
 * @property {string} populationName The task's.
 * @property {Examples} examples
 * @property {Token} [token] From the operator's sign-in service, or a function that gives a current one.
 * @property {string} [deviceId] In place of a token, for a leaf on this machine that has no key.
 * @property {string[]} [phases] Those to take part in. By default, both.
 * @property {AbortSignal} [signal] Ends the call, which then rejects with the signal's reason.
 * @property {(event: TaskEvent) => void} [onEvent]
 */

/**
 * Takes part as one device until the task is done. A lost connection is tried again for ever.
 *
 * Call it whatever the device holds. The guarantee needs who takes part not to depend on anyone's data, so a device
 * whose examples are too few or do not fit goes on polling, and sends zeros when it is invited. A "problem" event
 * and a warning in the console say why.
 * @param {JoinOptions} options
 * @returns {Promise<void>}
 * @throws {DeviceError} The program cannot be loaded, or the server refuses the token.
 */
export async function joinTask({
  phases = PHASES,
  signal = new AbortController().signal,
  onEvent = () => {},
  ...options
}) {
  if (typeof options.populationName !== "string") throw new DeviceError("give the task's populationName");
  if (!Array.isArray(phases) || !phases.length || phases.some((phase) => !PHASES.includes(phase))) {
    throw new DeviceError(`phases must list "training", "evaluation" or both, not ${JSON.stringify(phases)}`);
  }
  const device = new EdgeDevice({ ...options, phases, signal, onEvent });
  try {
    for (let seconds; (seconds = await device.poll()) !== null;) await sleep(seconds, signal);
  } finally {
    device.leaveJob();
  }
}

class EdgeDevice {
  #options;
  #connection;
  /** @type {string | null} */
  #jobId = null;
  /** @type {Map<string, {listing: Uint8Array<ArrayBuffer>, program: string, client?: DeviceClient}>} By phase. */
  #offered = new Map();
  /** @type {Record<string, unknown> | null} */
  #unsent = null;
  #failures = 0;

  /** @param {JoinOptions & Required<Pick<JoinOptions, "phases" | "signal" | "onEvent">>} options */
  constructor(options) {
    this.#options = options;
    this.#connection = new Connection(options);
  }

  /** Asks for work, and does any that it gets. Returns the seconds to wait, or null once the task is done. */
  async poll() {
    try {
      const isDone = await this.#step();
      this.#failures = 0;
      return isDone ? null : between(0.5, 1);
    } catch (pause) {
      if (!(pause instanceof Interrupted)) throw pause;
      this.#failures = pause.seconds === undefined ? this.#failures + 1 : 0;
      const seconds =
        pause.seconds === undefined
          ? between(0.5, 1) * Math.min(2 ** this.#failures, LONGEST_BACKOFF)
          : between(1, 1.2) * pause.seconds;
      this.#options.onEvent({
        type: this.#failures ? "retrying" : "waiting",
        seconds,
        reason: pause.message,
      });
      return seconds;
    }
  }

  leaveJob() {
    for (const { client } of this.#offered.values()) client?.delete();
    this.#offered.clear();
    this.#jobId = this.#unsent = null;
  }

  async #step() {
    if (this.#jobId === null) {
      const capabilities = { methods: ["litert"] };
      const job = await this.#ask("job", { job_name: this.#options.populationName, capabilities });
      if (job.status === "DONE") return true;
      await this.#takeJob(job);
    }
    // Asked before a result is sent again too, so that a large one is not sent after its round has closed.
    const task = await this.#ask("task", { job_id: this.#jobId, phases: [...this.#offered.keys()] });
    if (task.status === "DONE") return true;
    const { task_id, task_name: phase, task_data: data, cookie } = task;
    if (!this.#unsent || this.#unsent.task_id !== task_id) {
      const result = { upload: await this.#work(phase, data) };
      this.#unsent = { job_id: this.#jobId, task_id, task_name: phase, cookie, result };
    }
    const { status } = await this.#ask("result", this.#unsent);
    this.#unsent = null;
    this.#options.onEvent({ type: "result", phase, round: data.round, taken: status === "OK" });
    return status === "DONE";
  }

  /**
   * Returns an answer whose status is OK, NO_TASK or DONE.
   * @param {"job" | "task" | "result"} route
   * @param {object} fields
   */
  async #ask(route, fields) {
    const answer = await this.#connection.post(route, fields);
    const { status } = answer;
    if (status === "OK" || status === "DONE" || (status === "NO_TASK" && route === "result")) return answer;
    if (status === "NO_JOB") this.leaveJob();
    throw new Interrupted(
      status === "NO_JOB"
        ? `the server has no task for the population '${this.#options.populationName}'`
        : "the server asks the device to come back later",
      Math.min(answer.retry_wait ?? LONGEST_BACKOFF, LONGEST_WAIT),
    );
  }

  /**
   * The app hears of examples that do not fit now, and not only when the device is invited.
   * @param {Record<string, any>} job
   */
  async #takeJob(job) {
    this.leaveJob();
    for (const [phase, files] of Object.entries(job.job_data)) {
      if (!this.#options.phases.includes(phase)) continue;
      const listing = await this.#connection.blob(files.manifest);
      this.#offered.set(phase, { listing, program: files.program });
    }
    this.#jobId = job.job_id;
    this.#options.onEvent({ type: "joined", phases: [...this.#offered.keys()] });
    for (const [phase, { listing }] of this.#offered) {
      const manifest = readManifest(listing);
      await this.#keptFromTheServer(phase, () => this.#requireUsable(manifest));
    }
  }

  /** @param {Manifest} manifest */
  #requireUsable(manifest) {
    const { count } = readExamples(manifest, this.#options.examples);
    const least = Math.max(manifest.min_example_count, 1);
    if (count < least) throw new DeviceError(`it has ${count} examples, and the task needs ${least}`);
  }

  /**
   * For any failure that the examples may have caused. Returns undefined after one.
   * @template T
   * @param {string} phase
   * @param {() => T | Promise<T>} work
   */
  async #keptFromTheServer(phase, work) {
    try {
      return await work();
    } catch (failure) {
      this.#options.signal.throwIfAborted();
      const reason = messageOf(failure);
      console.warn(`task_builder: in ${phase}, this device sends zeros: ${reason}`);
      this.#options.onEvent({ type: "problem", phase, reason });
      return undefined;
    }
  }

  /**
   * Returns the upload in base64.
   * @param {string} phase
   * @param {{round: number, broadcast: string}} data
   */
  async #work(phase, { round, broadcast }) {
    const offered = this.#offered.get(phase);
    if (!offered) throw new Interrupted(`an earlier run of the app offered this device for ${phase}`);
    const { examples, signal, onEvent } = this.#options;
    onEvent({ type: "working", phase, round });
    offered.client ??= await DeviceClient.fromBytes(
      offered.listing,
      await this.#connection.blob(offered.program),
    );
    const { client } = offered;
    const { buffer } = await this.#connection.blob(broadcast, "no-store"); // It serves only this round.
    const upload = await this.#keptFromTheServer(phase, () => {
      this.#requireUsable(client.manifest);
      return client.run(new Float32Array(buffer), examples, { signal });
    });
    return base64(new Uint8Array((upload ?? new Float32Array(client.manifest.upload.size)).buffer));
  }
}

/** @param {Uint8Array} bytes */
function base64(bytes) {
  const chunk = 8192; // A call takes only so many arguments.
  let text = "";
  for (let start = 0; start < bytes.length; start += chunk) {
    text += String.fromCharCode(...bytes.subarray(start, start + chunk));
  }
  return btoa(text);
}

/**
 * @param {number} least
 * @param {number} most
 */
function between(least, most) {
  return least + Math.random() * (most - least);
}

/**
 * @param {number} seconds
 * @param {AbortSignal} signal
 * @returns {Promise<void>}
 */
function sleep(seconds, signal) {
  signal.throwIfAborted();
  return new Promise((resolve, reject) => {
    const stop = () => {
      clearTimeout(timer);
      reject(signal.reason);
    };
    const timer = setTimeout(() => {
      signal.removeEventListener("abort", stop);
      resolve();
    }, 1000 * seconds);
    signal.addEventListener("abort", stop, { once: true });
  });
}
