/** A device's requests to a gateway, and which of their failures are worth another try. */

import { DeviceError, messageOf } from "./errors.js";
import { blobSha256 } from "./hashing.js";
import { between, within } from "./waiting.js";

const LOOPBACK = ["localhost", "127.0.0.1", "[::1]"];
const JWT = /^[\w-]+\.[\w-]+\.[\w-]*$/;
const LONGEST_TOKEN = 16_000;
const LONGEST_TEXT = 65_536;
const POLL_SECONDS = 60;
const TRANSFER_SECONDS = 600;
const [USUAL_WAIT, SHORTEST_WAIT, LONGEST_WAIT] = [60, 0.5, 3600];
const LONGEST_BACKOFF = 60;
const TRIES_WITH_A_NEW_TOKEN = 3;
// What something in front of the gateway says of a request that it will never pass on, and how often it may.
const REFUSALS = [400, 401, 403, 404, 405, 414, 431];
const MOST_REFUSALS = 5;

/** @typedef {string | (() => string | Promise<string>)} Token */

/**
 * @typedef {object} Access
 * @property {string | URL} url Of the gateway, or of the load balancer in front of it. It may be relative.
 * @property {string} populationName The task's.
 * @property {Token} [token] From the operator's sign-in service, or a function that gives a current one.
 * @property {string} [deviceId] In place of a token, for a gateway on this machine that has no key.
 */

/** @typedef {Record<string, unknown> & {result?: import("./uploads.js").Result}} Fields Of a request. */

/** The server could not be reached, or asks for patience. */
export class Interrupted extends Error {
  /**
   * @param {string} reason
   * @param {number} [seconds] How long the server asks the device to wait.
   * @param {string} [status] Of the gateway's answer.
   */
  constructor(reason, seconds, status) {
    super(reason);
    this.seconds = seconds;
    this.status = status;
  }

  /**
   * How long to wait, with jitter.
   * @param {number} failures In a row, with this one.
   */
  pause(failures) {
    if (this.seconds !== undefined) return between(1, 1.2) * this.seconds;
    return between(0.5, 1) * Math.min(2 ** failures, LONGEST_BACKOFF);
  }
}

export class Connection {
  #url;
  #token;
  #deviceId;
  #refusedTokens = 0;
  #refusals = 0;
  /** @type {Set<string>} Files that the browser's cache may hold a bad copy of. */
  #damaged = new Set();

  /** @param {Access} access */
  constructor({ url, populationName, token, deviceId }) {
    if (typeof populationName !== "string") throw new DeviceError("give the task's populationName");
    const place = resolved(url);
    if (place?.protocol !== "https:" && !(place?.protocol === "http:" && LOOPBACK.includes(place.hostname))) {
      throw new DeviceError(`the address '${url}' must start with https://, unless it is this machine's`);
    }
    if (Boolean(token) === Boolean(deviceId)) {
      throw new DeviceError("give either a token, or a deviceId for a leaf that has no key");
    }
    if (deviceId && (typeof deviceId !== "string" || !/^[ -~]+$/.test(deviceId))) {
      throw new DeviceError("the deviceId must be a string of printable ASCII");
    }
    this.#url = place.href.replace(/\/+$/, "");
    this.#token = token;
    this.#deviceId = deviceId;
  }

  /**
   * @param {"job" | "task" | "result" | "model"} route
   * @param {Fields} fields
   * @param {AbortSignal} signal
   * @param {() => Promise<void>} [lastCheck] May throw. It comes after the wait for a token.
   * @returns {Promise<Record<string, any>>} An answer whose status is OK or DONE or, for a result, NO_TASK.
   */
  async post(route, fields, signal, lastCheck) {
    const request = { method: "POST", headers: await this.#headers(signal), body: bodyOf(fields) };
    await lastCheck?.();
    const reply = await this.#send(
      route,
      request,
      route === "result" ? TRANSFER_SECONDS : POLL_SECONDS,
      signal,
    );
    const answer = await parsed(reply.body);
    const status = answer?.status;
    if (typeof status !== "string") throw this.#fromProxy(reply);
    this.#refusals = 0;
    this.#refusedTokens = reply.code === 401 ? this.#refusedTokens + 1 : 0;
    const message = String(answer.message ?? "the server asks the device to come back later");
    if (status === "ERROR") {
      const mayRenew = typeof this.#token === "function" && this.#refusedTokens < TRIES_WITH_A_NEW_TOKEN;
      if (reply.code === 408 || (reply.code === 401 && mayRenew)) throw new Interrupted(message);
      throw new DeviceError(`the server refuses the request: ${message}`);
    }
    if (status === "OK" || status === "DONE" || (status === "NO_TASK" && route === "result")) return answer;
    throw new Interrupted(message, secondsOf(answer.retry_wait ?? reply.retryAfter) ?? USUAL_WAIT, status);
  }

  /**
   * @param {string} address
   * @param {AbortSignal} signal
   * @param {{cache?: RequestCache, hash?: typeof blobSha256}} [options] A worker's `hash` keeps the page free.
   */
  async blob(address, signal, { cache = "default", hash = blobSha256 } = {}) {
    const digest = typeof address === "string" && /^blobs\/([0-9a-f]{64})$/.exec(address)?.[1];
    if (!digest) {
      throw new DeviceError(
        `the server names a file by '${String(address).slice(0, 100)}', which is not a hash`,
      );
    }
    const request = { cache: this.#damaged.delete(address) ? "reload" : cache };
    const reply = await this.#send(address, request, TRANSFER_SECONDS, signal);
    if (reply.code !== 200 && reply.code !== 404) throw this.#fromProxy(reply);
    if ((await hash(reply.body)) === digest) return reply.body;
    this.#damaged.add(address);
    throw new Interrupted(`a file is damaged, or has gone with its round (HTTP ${reply.code})`);
  }

  /** @param {{code: number, retryAfter: string | null}} reply */
  #fromProxy({ code, retryAfter }) {
    if (code === 413)
      return new DeviceError("something in front of the server refuses the upload as too large");
    this.#refusals = REFUSALS.includes(code) ? this.#refusals + 1 : 0;
    const reason = `the server, or something in front of it, answers with HTTP ${code}`;
    if (this.#refusals < MOST_REFUSALS) return new Interrupted(reason, secondsOf(retryAfter));
    return new DeviceError(`${reason}; check the address, and that proxy's rules`);
  }

  /** @param {AbortSignal} signal */
  async #headers(signal) {
    const headers = new Headers({ "Content-Type": "application/json" });
    if (this.#deviceId) headers.set("X-Flare-Device-ID", this.#deviceId);
    else headers.set("Authorization", `Bearer ${await this.#currentToken(signal)}`);
    return headers;
  }

  /** @param {AbortSignal} signal */
  async #currentToken(signal) {
    const source = this.#token;
    let given;
    try {
      given = typeof source === "function" ? await within(POLL_SECONDS, signal, () => source()) : source;
    } catch (failure) {
      signal.throwIfAborted();
      // A lost connection keeps the app from its sign-in service too.
      throw new Interrupted(`cannot get a token: ${messageOf(failure)}`);
    }
    const token = typeof given === "string" ? given.trim() : "";
    if (!JWT.test(token)) {
      // Such as the sign-in service's page of errors.
      if (typeof source === "function")
        throw new Interrupted("the token function gave something that is not a token");
      throw new DeviceError("the token is not a JWT");
    }
    if (token.length > LONGEST_TOKEN) {
      throw new DeviceError(`the token is over the limit of ${LONGEST_TOKEN} characters`);
    }
    return token;
  }

  /**
   * @param {string} path
   * @param {RequestInit} request
   * @param {number} seconds
   * @param {AbortSignal} signal
   */
  async #send(path, request, seconds, signal) {
    try {
      return await within(seconds, signal, async (signal) => {
        const response = await fetch(`${this.#url}/${path}`, { ...request, signal });
        const body = await response.blob();
        return { code: response.status, body, retryAfter: response.headers.get("Retry-After") };
      });
    } catch (failure) {
      signal.throwIfAborted();
      // A browser does not tell a script which of the two it was.
      throw new Interrupted(
        `the server cannot be reached, or does not allow the origin ${globalThis.origin}: ${messageOf(failure)}`,
      );
    }
  }
}

/** @param {boolean} holds */
export function requireProtocol(holds) {
  if (!holds) throw new DeviceError("the server's answer is not in the protocol");
}

/** @param {Fields} fields */
function bodyOf({ result, ...others }) {
  const text = JSON.stringify(others);
  if (!result) return text;
  const parts = [`${text.slice(0, -1)},"result":`, result, "}"];
  // Fetch takes a large Blob far faster than text, but a browser's tools show only text.
  return result.length > LONGEST_TEXT
    ? new Blob(parts)
    : parts[0] + new TextDecoder().decode(result) + parts[2];
}

/** @param {unknown} url */
function resolved(url) {
  try {
    return typeof url === "string" || url instanceof URL ? new URL(url, globalThis.location?.href) : null;
  } catch {
    return null;
  }
}

/** @param {unknown} stated */
function secondsOf(stated) {
  const seconds = typeof stated === "string" && stated.trim() ? Number(stated) : stated;
  if (typeof seconds !== "number" || !(seconds >= 0)) return undefined;
  return Math.min(Math.max(seconds, SHORTEST_WAIT), LONGEST_WAIT);
}

/** @param {Blob} body */
async function parsed(body) {
  try {
    return JSON.parse(await body.text());
  } catch {
    return null;
  }
}
