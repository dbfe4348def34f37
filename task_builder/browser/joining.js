/** Takes part in one task, on the page's thread, with examples that the app keeps. */

import { Database } from "./database.js";
import { guarded } from "./events.js";
import { PrivacyRecord } from "./limits.js";
import { liteRtOnPage } from "./litert_on_page.js";
import { Participant } from "./participant.js";
import { usableColumns } from "./rows.js";
import { Trainer } from "./trainer.js";
import { unlessAborted } from "./waiting.js";

/** @import { Access } from "./connection.js" */
/** @import { Listener } from "./events.js" */
/** @import { Examples } from "./examples.js" */
/** @import { Limits } from "./limits.js" */

/**
 * @typedef {object} JoinSettings
 * @property {Examples | (() => Examples | Promise<Examples>)} examples A function is called for each round.
 * @property {string[]} [phases] Those to take part in. By default, both.
 * @property {Limits} [limits]
 * @property {string} [keyholderKeys] The text of one or more keyholder.pub, which must come with the app and not from
 *   the server. The device then joins only tasks that one of them has signed, and masks all that it sends.
 * @property {string} [storageName] For a page that plays several devices. Each name has a record of its own.
 * @property {string | URL} [wasmUrl] Of the wasm folder of `@litertjs/core`.
 * @property {AbortSignal} [signal] Ends the call, which then rejects with the signal's reason.
 * @property {Listener} [onEvent]
 */

/** @typedef {Access & JoinSettings} JoinOptions */

/**
 * Takes part as one device until the task is done. A lost connection is tried again for ever.
 *
 * Call it whatever the device holds. The guarantee needs who takes part not to depend on anyone's data, so a device
 * whose examples are too few goes on polling, and sends zeros when it is invited. A "problem" event and a warning
 * in the console say why.
 * @param {JoinOptions} options
 * @returns {Promise<void>}
 * @throws {DeviceError} The task is beyond `limits`, the program cannot be loaded, or the server refuses the token.
 */
export async function joinTask(options) {
  const { examples, phases, keyholderKeys, wasmUrl, signal = new AbortController().signal } = options;
  const database = new Database(options.storageName);
  const record = new PrivacyRecord(database, options.populationName, options.limits);
  const current = () => unlessAborted(typeof examples === "function" ? examples() : examples, signal);
  const trainer = new Trainer(
    () => unlessAborted(liteRtOnPage(wasmUrl), signal),
    async (manifest) => usableColumns(manifest, await current()),
    { alwaysShuffles: false },
  );
  const tell = guarded(options.onEvent);
  const parts = { record, trainer, storageName: database.name, tell, phases, keyholderKeys };
  try {
    await new Participant(options, parts).takePart(signal);
  } finally {
    trainer.delete();
  }
}
