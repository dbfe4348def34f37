/** One device's side of the protocol: poll, keep the limits, report, and carry on after a lost connection. */

import { Connection, Interrupted, requireProtocol } from "./connection.js";
import { DeviceError, messageOf, Refused } from "./errors.js";
import { bytesOf } from "./hashing.js";
import { isSigned, signingKeys } from "./keys.js";
import { Declined } from "./limits.js";
import { MASKED, readManifest } from "./manifest.js";
import { loadSuite, newMask } from "./sealing.js";
import { isCount, readTerms } from "./terms.js";
import { resultOf } from "./uploads.js";
import { between, sleep, unlessAborted } from "./waiting.js";

/** @import { Access, Fields } from "./connection.js" */
/** @import { Listener } from "./events.js" */
/** @import { Invitation, PrivacyRecord } from "./limits.js" */
/** @import { ProgramFiles } from "./loaded.js" */
/** @import { Manifest } from "./manifest.js" */
/** @import { Terms } from "./terms.js" */
/** @import { Calls } from "./worker_client.js" */

const PHASES = ["training", "evaluation"];
const RECHECK_SECONDS = 5; // Of the app's conditions.
const MOST_RESENDS = 3;

/**
 * @typedef {object} Parts
 * @property {PrivacyRecord} record
 * @property {Pick<Calls, "prepare" | "check" | "play">} trainer
 * @property {(blob: Blob, signal: AbortSignal) => Promise<string>} [hash] SHA-256, off the page's thread.
 * @property {string} storageName
 * @property {Listener} tell
 * @property {string[]} [phases]
 * @property {string} [keyholderKeys]
 * @property {() => Promise<boolean>} [hasConsent] Without it, the app answers for consent.
 * @property {() => boolean | Promise<boolean>} [conditions]
 */

/** @typedef {{files: ProgramFiles, broadcastSize: number, uploadSize: number}} Offer */
/** @typedef {{id: string, terms: Terms | null, offers: Map<string, Offer>}} Job Its offers are by phase. */

export class Participant {
  #connection;
  #population;
  #phases;
  #parts;
  #pinned;
  /** @type {Set<string>} The phases for which the examples have been checked. */
  #checked = new Set();
  /** @type {Job | null} */
  #job = null;
  #failures = 0;
  #hasToldDone = false; // A gateway says so at each look for the next task.

  /**
   * @param {Access} access
   * @param {Parts} parts
   */
  constructor(access, parts) {
    const { phases = PHASES } = parts;
    if (!Array.isArray(phases) || !phases.length || phases.some((phase) => !PHASES.includes(phase))) {
      throw new DeviceError(
        `phases must list "training", "evaluation" or both, not ${JSON.stringify(phases)}`,
      );
    }
    this.#connection = new Connection(access);
    this.#population = access.populationName;
    this.#phases = phases;
    this.#parts = parts;
    this.#pinned = parts.keyholderKeys === undefined ? null : signingKeys(parts.keyholderKeys);
  }

  /**
   * Returns once the task is done.
   * @param {AbortSignal} signal
   */
  async takePart(signal) {
    if (!globalThis.navigator?.locks) {
      throw new DeviceError(
        "only a page from https or localhost, in a browser with Web Locks, can be a device",
      );
    }
    this.#job = null;
    try {
      for (let seconds; (seconds = await this.#poll(signal)) !== null;) await sleep(seconds, signal);
    } catch (failure) {
      signal.throwIfAborted();
      if (failure instanceof Refused) this.#parts.tell({ type: "refused", reason: failure.message });
      throw failure;
    }
    await this.#parts.record.forgetResults();
    if (!this.#hasToldDone) this.#parts.tell({ type: "done" });
    this.#hasToldDone = true;
  }

  /**
   * Asks for work, and does any that it gets. Returns the seconds to wait, or null once the task is done.
   * @param {AbortSignal} signal
   */
  async #poll(signal) {
    try {
      await this.#requireConditions(signal);
      const isDone = await this.#step(signal);
      this.#failures = 0;
      return isDone ? null : between(0.5, 1);
    } catch (failure) {
      signal.throwIfAborted();
      if (!(failure instanceof Interrupted)) throw failure;
      let reason = failure.message;
      if (failure.status === "NO_JOB") {
        this.#job = null;
        reason = `the server has no task for the population '${this.#population}'`;
      }
      this.#failures = failure.seconds === undefined ? this.#failures + 1 : 0;
      const seconds = failure.pause(this.#failures);
      this.#parts.tell({ type: this.#failures ? "retrying" : "waiting", seconds, reason });
      return seconds;
    }
  }

  /** @param {AbortSignal} signal */
  async #requireConditions(signal) {
    const { conditions = () => true } = this.#parts;
    let areMet;
    try {
      areMet = await unlessAborted(conditions(), signal);
    } catch (failure) {
      throw new Interrupted(`the app's conditions have failed: ${messageOf(failure)}`);
    }
    if (!areMet) throw new Interrupted("the app's conditions are not met", RECHECK_SECONDS);
    await this.#requireConsent();
  }

  /** It is read from storage each time, since a tab may miss the news that it was withdrawn. */
  #requireConsent = async () => {
    if ((await this.#parts.hasConsent?.()) === false) {
      throw new Interrupted("the user has not agreed", RECHECK_SECONDS);
    }
  };

  /**
   * Returns whether the task is done.
   * @param {AbortSignal} signal
   * @returns {Promise<boolean>}
   */
  async #step(signal) {
    if (!this.#job) {
      const fields = { job_name: this.#population, capabilities: { methods: ["litert"] } };
      const answer = await this.#connection.post("job", fields, signal, this.#requireConsent);
      if (answer.status === "DONE") return true;
      this.#hasToldDone = false;
      this.#job = await this.#takeJob(answer, signal);
    }
    const job = this.#job;
    // Held for one round only, because a frozen tab keeps its lock.
    const name = JSON.stringify([this.#parts.storageName, this.#population, "round"]);
    return navigator.locks.request(name, { ifAvailable: true }, (lock) => {
      if (!lock) throw new Interrupted("another tab has the turn", 1);
      return this.#round(job, signal);
    });
  }

  /**
   * The programs are loaded now, and not within a round's deadline. The app also hears of its examples.
   * @param {Record<string, any>} answer
   * @param {AbortSignal} signal
   * @returns {Promise<Job>}
   */
  async #takeJob({ job_id: id, job_data: data }, signal) {
    const { record, trainer, tell } = this.#parts;
    requireProtocol(typeof id === "string" && isObject(data) && Object.values(data).every(isObject));
    const phases = Object.keys(data).filter((phase) => this.#phases.includes(phase));
    const terms = await this.#termsOf(data, signal);
    if (
      terms &&
      phases.some((each) => data[each].manifest !== `blobs/${terms.phases[each]?.manifest_sha256}`)
    ) {
      throw new DeviceError("the server offers a program that the task's terms do not name");
    }
    if (this.#pinned) await unlessAborted(loadSuite(), signal);
    await record.admit(terms);
    const offers = new Map();
    for (const phase of phases) {
      const address = data[phase].manifest;
      const manifest = await this.#fetch(address, signal);
      const fields = readManifest(await bytesOf(manifest));
      requireAgreement(terms, phase, fields);
      const files = { address, manifest, program: await this.#fetch(data[phase].program, signal) };
      offers.set(phase, { files, broadcastSize: fields.broadcast.size, uploadSize: fields.upload.size });
      await trainer.prepare({ phase, files }, signal);
    }
    const problems = [];
    for (const [phase, { files }] of offers) {
      if (this.#checked.has(phase)) continue;
      this.#checked.add(phase); // Once, or a server could time the examples as often as it liked.
      const problem = await trainer
        .check({ phase, files }, signal)
        .catch((cause) => asProblem(cause, signal));
      if (problem) problems.push({ phase, ...problem });
    }
    tell({ type: "joined", phases });
    for (const problem of problems) tell({ type: "problem", ...problem });
    return { id, terms, offers };
  }

  /**
   * The one place that sees the terms' exact bytes. Nothing of the task has been counted or fetched yet: a crafted
   * program could read examples through its running time.
   * @param {Record<string, {terms?: string, signature?: unknown}>} data
   * @param {AbortSignal} signal
   */
  async #termsOf(data, signal) {
    const { terms: address, signature } = Object.values(data).find((files) => "terms" in files) ?? {};
    const terms = address
      ? await readTerms(await bytesOf(await this.#connection.blob(address, signal)))
      : null;
    const name = `'${this.#population}'`;
    if (!this.#pinned) {
      if (terms?.secure_aggregation) {
        throw new Refused(`the task of ${name} uses secure aggregation; give its keyholder's keyholderKeys`);
      }
    } else if (!terms?.secure_aggregation) {
      throw new Refused(`the task of ${name} has no secure aggregation, and this app sends nothing unmasked`);
    } else if (
      terms.population_name !== this.#population ||
      !(await isSigned(terms.digest, signature, this.#pinned))
    ) {
      throw new Refused(`no keyholder that this app knows has signed the terms of ${name}`);
    }
    return terms;
  }

  /**
   * @param {string} address
   * @param {AbortSignal} signal
   * @param {RequestCache} [cache]
   */
  #fetch(address, signal, cache) {
    const { hash } = this.#parts;
    return this.#connection.blob(address, signal, { cache, hash: hash && ((blob) => hash(blob, signal)) });
  }

  /**
   * @param {Job} job
   * @param {AbortSignal} signal
   */
  async #round(job, signal) {
    const { record, tell } = this.#parts;
    const phases = await record.openPhases(job.terms, [...job.offers.keys()]);
    // Asked before a lost result is sent again too, so that a large one is not sent after its round.
    const task = await this.#connection.post(
      "task",
      { job_id: job.id, phases },
      signal,
      this.#requireConsent,
    );
    if (task.status === "DONE") return true;
    const { task_id, task_name: phase, cookie } = task;
    const { round, broadcast } = task.task_data ?? {};
    requireProtocol(task_id !== undefined && isCount(round) && typeof broadcast === "string");
    const offer = job.offers.get(phase);
    if (!offer) throw new Interrupted("an earlier run of the app offered this device");
    let result;
    try {
      result = await this.#result(offer, { terms: job.terms, phase, round, broadcast }, signal);
    } catch (failure) {
      if (!(failure instanceof Declined)) throw failure;
      tell({ type: "declined", phase, round, reason: failure.message });
      throw new Interrupted(`this device declines round ${round}: ${failure.message}`);
    }
    const fields = { job_id: job.id, task_id, task_name: phase, cookie, result };
    const { status } = await this.#send(fields, signal);
    tell({ type: "result", phase, round, taken: status === "OK" });
    return status === "DONE";
  }

  /**
   * A result that is told to come back does so with no poll, which might be shed until after the round's deadline.
   * @param {Fields} fields
   * @param {AbortSignal} signal
   */
  async #send(fields, signal) {
    for (let resends = 0; ; resends++) {
      try {
        return await this.#connection.post("result", fields, signal, this.#requireConsent);
      } catch (failure) {
        const mayResend = failure instanceof Interrupted && failure.status === "RETRY";
        if (!mayResend || resends === MOST_RESENDS) throw failure;
        const seconds = failure.pause(0);
        this.#parts.tell({ type: "waiting", seconds, reason: failure.message });
        await sleep(seconds, signal);
      }
    }
  }

  /**
   * Asked again for a round that it has joined, it sends the same bytes, which tell nothing new.
   * @param {Offer} offer
   * @param {Invitation} invitation
   * @param {AbortSignal} signal
   */
  async #result({ files, broadcastSize, uploadSize }, invitation, signal) {
    const { record, trainer, tell, hasConsent } = this.#parts;
    const { terms, phase, round } = invitation;
    const earlier = await record.earlierResult(invitation);
    if (earlier) return earlier;
    tell({ type: "working", phase, round });
    const broadcast = await this.#fetch(invitation.broadcast, signal, "no-store"); // It serves one round.
    if (broadcast.size !== 4 * broadcastSize) {
      throw new DeviceError("the server's broadcast does not fit its program");
    }
    const mask = terms && (await newMask(terms, phase, round));
    const work = { phase, files, broadcast, bounds: terms && terms.phases[phase].bounds, mask };
    const { result, problem } = await trainer.play(work, signal).catch(async (failure) => {
      const problem = asProblem(failure, signal);
      return { result: await resultOf(new Float32Array(uploadSize), mask), problem };
    });
    if (problem) tell({ type: "problem", phase, ...problem });
    signal.throwIfAborted();
    return record.commit(invitation, result, Boolean(hasConsent));
  }
}

/**
 * The examples may be what ended the worker, so the server must not see a difference.
 * @param {unknown} failure
 * @param {AbortSignal} signal
 */
function asProblem(failure, signal) {
  signal.throwIfAborted();
  const reason = `this device sends zeros: ${messageOf(failure)}`;
  return { reason, misfits: 0, usable: 0, sendsZeros: true };
}

/**
 * @param {Terms | null} terms
 * @param {string} phase
 * @param {Manifest} manifest
 */
function requireAgreement(terms, phase, { upload_encoding: encoding, upload }) {
  const runs = terms?.secure_aggregation ? terms.phases[phase].bounds : null;
  const agree = runs
    ? encoding === MASKED && runs.reduce((sum, { size }) => sum + size, 0) === upload.size
    : encoding !== MASKED;
  if (!agree) throw new DeviceError("the task's terms and its program disagree about secure aggregation");
}

/** @param {unknown} value */
function isObject(value) {
  return typeof value === "object" && value !== null;
}
