/** Waits that a signal can end. */

/**
 * @param {number} least
 * @param {number} most
 */
export function between(least, most) {
  return least + Math.random() * (most - least);
}

/**
 * Rejects with the signal's reason, even if the promise never settles.
 * @template T
 * @param {T | Promise<T>} promise
 * @param {AbortSignal} signal
 * @returns {Promise<T>}
 */
export function unlessAborted(promise, signal) {
  return new Promise((resolve, reject) => {
    const stop = () => reject(signal.reason);
    if (signal.aborted) stop();
    signal.addEventListener("abort", stop);
    Promise.resolve(promise)
      .then(resolve, reject)
      .finally(() => signal.removeEventListener("abort", stop));
  });
}

/**
 * Gives `work` a signal that also ends after a time. AbortSignal.any would need Safari 17.4.
 * @template T
 * @param {number} seconds
 * @param {AbortSignal} signal
 * @param {(signal: AbortSignal) => T | Promise<T>} work
 */
export async function within(seconds, signal, work) {
  signal.throwIfAborted();
  const both = new AbortController();
  const sources = [signal, AbortSignal.timeout(1000 * seconds)];
  const stop = () => both.abort(sources.find((each) => each.aborted)?.reason);
  for (const each of sources) each.addEventListener("abort", stop);
  try {
    return await unlessAborted(work(both.signal), both.signal);
  } finally {
    for (const each of sources) each.removeEventListener("abort", stop);
  }
}

/**
 * @param {number} seconds
 * @param {AbortSignal} signal
 */
export async function sleep(seconds, signal) {
  const milliseconds = Math.min(1000 * seconds, 2 ** 31 - 1); // A longer timer fires at once.
  let timer;
  try {
    await unlessAborted(new Promise((resolve) => (timer = setTimeout(resolve, milliseconds))), signal);
  } finally {
    clearTimeout(timer);
  }
}

/** Uses a message, because a timer in a hidden tab waits a second or more. */
export function yieldToEvents() {
  const { port1, port2 } = new MessageChannel();
  return new Promise((resolve) => {
    port1.onmessage = resolve;
    port2.postMessage(null);
  }).finally(() => port1.close());
}
