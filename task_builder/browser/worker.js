/** A Device's worker. It reads the examples, trains and predicts. Only the page talks to the server. */

import { Database } from "./database.js";
import { messageOf } from "./errors.js";
import { ExampleStore } from "./example_store.js";
import { blobSha256 } from "./hashing.js";
import { startLiteRt } from "./litert.js";
import { Predictor } from "./predictor.js";
import { usableRows } from "./rows.js";
import { Trainer } from "./trainer.js";

/** @import { Calls, WorkerSettings } from "./worker_client.js" */

/** @param {MessageEvent<WorkerSettings>} first */
self.onmessage = ({ data: { wasmFiles, storageName, store } }) => {
  let canStart = true;
  const liteRt = () =>
    startLiteRt(wasmFiles).catch((failure) => {
      canStart = false; // A thread remembers a failed import, so only a new worker can try again.
      throw failure;
    });
  const examples = new ExampleStore(new Database(storageName), store);
  const trainer = new Trainer(liteRt, async (manifest) => usableRows(manifest, await examples.read()), {
    alwaysShuffles: true,
  });
  const predictor = new Predictor(liteRt);

  // Each has a queue, so no program is freed while it runs, and a prediction waits for one step at most.
  const [training, predicting] = [queue(), queue()];
  /** @type {Calls} */
  const calls = {
    hash: blobSha256,
    prepare: (work) => training(() => trainer.prepare(work)),
    check: (work, signal) => training(() => trainer.check(work, signal)),
    play: (work, signal) => training(() => trainer.play(work, signal)),
    load: (model) => predicting(async () => void (await predictor.load(model))),
    predict: ({ model, example }) => predicting(() => predictor.predict(model, example)),
  };

  /** @type {Map<number, AbortController>} */
  const running = new Map();

  /** @param {MessageEvent<{id: number, name?: keyof Calls, input?: any}>} message With no name, it cancels. */
  self.onmessage = async ({ data: { id, name, input } }) => {
    if (!name) return running.get(id)?.abort();
    const stopping = new AbortController();
    running.set(id, stopping);
    try {
      const output = await calls[name](input, stopping.signal);
      self.postMessage(
        { id, output },
        { transfer: output instanceof Object && "result" in output ? [output.result.buffer] : [] },
      );
    } catch (failure) {
      self.postMessage({ id, failure: messageOf(failure), isFatal: !canStart });
    } finally {
      running.delete(id);
    }
  };
};

/** @returns {<T>(work: () => Promise<T>) => Promise<T>} */
function queue() {
  let last = Promise.resolve();
  return (work) => {
    const outcome = last.then(work);
    last = outcome.then(
      () => {},
      () => {},
    );
    return outcome;
  };
}
