/** The seed of an upload's mask, which only the keyholder can open. No worker imports this file. */

import { DeviceError, messageOf } from "./errors.js";
import { fromHex } from "./hashing.js";
import { importHpke } from "./hpke.js";

/** @import { Terms } from "./terms.js" */
/** @import { Mask } from "./uploads.js" */

const SEED_BYTES = 32;

export async function loadSuite() {
  const { CipherSuite, DhkemX25519HkdfSha256, HkdfSha256, Aes128Gcm } = await importHpke().catch((cause) => {
    throw new DeviceError(`cannot load @hpke/core, which secure aggregation needs: ${messageOf(cause)}`, {
      cause,
    });
  });
  return new CipherSuite({ kem: new DhkemX25519HkdfSha256(), kdf: new HkdfSha256(), aead: new Aes128Gcm() });
}

/**
 * A fresh seed, which opens only for this task, phase and round.
 * @param {Terms} terms
 * @param {string} phase
 * @param {number} round
 * @returns {Promise<Mask | null>} Null for a task without secure aggregation.
 */
export async function newMask({ secure_aggregation: secure, digest, phases }, phase, round) {
  if (!secure) return null;
  const suite = await loadSuite();
  const seed = crypto.getRandomValues(new Uint8Array(SEED_BYTES));
  const info = new TextEncoder().encode(`task_builder/seed/1/${digest}/${phase}/${round}`);
  try {
    const recipientPublicKey = await suite.kem.deserializePublicKey(fromHex(secure.keyholder_key));
    const { enc, ct } = await suite.seal({ recipientPublicKey, info }, seed);
    const sealed = Uint8Array.of(...new Uint8Array(enc), ...new Uint8Array(ct));
    return { seed, sealed, runs: phases[phase].bounds };
  } catch (cause) {
    throw new DeviceError(`this browser cannot seal a seed for the keyholder: ${messageOf(cause)}`, {
      cause,
    });
  }
}
