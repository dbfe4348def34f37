/** A device's requests to an edge job, and which of their failures are worth another try. */

import { DeviceError, messageOf } from "./errors.js";
import { sha256 } from "./hashing.js";

const LOOPBACK = ["localhost", "127.0.0.1", "[::1]"];
const POLL_SECONDS = 60;
const TRANSFER_SECONDS = 600;
const TRIES_WITH_A_NEW_TOKEN = 3;

/** @typedef {string | (() => string | Promise<string>)} Token */

/** The server could not be reached, or asks for patience. */
export class Interrupted extends Error {
  /**
   * @param {string} reason
   * @param {number} [seconds] How long the server asks the device to wait.
   */
  constructor(reason, seconds) {
    super(reason);
    this.seconds = seconds;
  }
}

export class Connection {
  #url;
  #token;
  #deviceId;
  #signal;
  #refusedTokens = 0;
  /** @type {Set<string>} Files that the browser's cache may hold a bad copy of. */
  #damaged = new Set();

  /** @param {{url: string | URL, token?: Token, deviceId?: string, signal: AbortSignal}} options */
  constructor({ url, token, deviceId, signal }) {
    const place = URL.canParse(url) ? new URL(url) : null;
    if (place?.protocol !== "https:" && !(place?.protocol === "http:" && LOOPBACK.includes(place.hostname))) {
      throw new DeviceError(`the address '${url}' must start with https://, unless it is this machine's`);
    }
    if (Boolean(token) === Boolean(deviceId)) {
      throw new DeviceError("give either a token, or a deviceId for a leaf that has no key");
    }
    this.#url = place.href.replace(/\/+$/, "");
    this.#token = token;
    this.#deviceId = deviceId;
    this.#signal = signal;
  }

  /**
   * @param {"job" | "task" | "result"} route
   * @param {object} fields
   * @returns {Promise<Record<string, any>>} An answer whose status is not ERROR.
   */
  async post(route, fields) {
    const request = { method: "POST", headers: await this.#headers(), body: JSON.stringify(fields) };
    const seconds = route === "result" ? TRANSFER_SECONDS : POLL_SECONDS;
    const { code, bytes } = await this.#send(route, request, seconds);
    const answer = parsed(bytes);
    if (!answer?.status) {
      // A load balancer's own page.
      if (code === 413) {
        throw new DeviceError("something in front of the server refuses the upload as too large");
      }
      throw new Interrupted(`something in front of the server answers with HTTP ${code}`);
    }
    this.#refusedTokens = code === 401 ? this.#refusedTokens + 1 : 0;
    const mayRenew = typeof this.#token === "function" && this.#refusedTokens < TRIES_WITH_A_NEW_TOKEN;
    if (code === 408 || (code === 401 && mayRenew)) throw new Interrupted(answer.message);
    if (answer.status === "ERROR") throw new DeviceError(`the server refuses the request: ${answer.message}`);
    return answer;
  }

  /**
   * @param {string} address
   * @param {RequestCache} [cache]
   */
  async blob(address, cache = "default") {
    const digest = /^blobs\/([0-9a-f]{64})$/.exec(address)?.[1];
    if (!digest) {
      throw new DeviceError(
        `the server names a file by '${String(address).slice(0, 100)}', which is not a hash`,
      );
    }
    const request = { cache: this.#damaged.delete(address) ? "reload" : cache };
    const { code, bytes } = await this.#send(address, request, TRANSFER_SECONDS);
    if ((await sha256(bytes)) !== digest) {
      this.#damaged.add(address);
      throw new Interrupted(`a file is damaged, or has gone with its round (HTTP ${code})`);
    }
    return bytes;
  }

  async #headers() {
    let token;
    try {
      token = typeof this.#token === "function" ? await this.#token() : this.#token;
    } catch (failure) {
      // A lost connection keeps the app from its sign-in service too.
      throw new Interrupted(`cannot get a token: ${messageOf(failure)}`);
    }
    const identity = this.#token ? token : this.#deviceId;
    if (typeof identity !== "string" || !/^[ -~]+$/.test(identity.trim())) {
      throw new DeviceError(`the ${this.#token ? "token" : "deviceId"} must be a string of printable ASCII`);
    }
    const headers = new Headers({ "Content-Type": "application/json" });
    if (this.#token) headers.set("Authorization", `Bearer ${identity.trim()}`);
    else headers.set("X-Flare-Device-ID", identity);
    return headers;
  }

  /**
   * @param {string} path
   * @param {RequestInit} request
   * @param {number} seconds
   */
  async #send(path, request, seconds) {
    const signal = AbortSignal.any([this.#signal, AbortSignal.timeout(1000 * seconds)]);
    try {
      const response = await fetch(`${this.#url}/${path}`, { ...request, signal });
      return { code: response.status, bytes: new Uint8Array(await response.arrayBuffer()) };
    } catch (failure) {
      this.#signal.throwIfAborted();
      // A browser does not tell a script which of the two it was.
      throw new Interrupted(
        `the server cannot be reached, or does not allow the origin ${origin}: ${messageOf(failure)}`,
      );
    }
  }
}

/** @param {Uint8Array} bytes */
function parsed(bytes) {
  try {
    return JSON.parse(new TextDecoder().decode(bytes));
  } catch {
    return null;
  }
}
