/** program.json: all that an app must know to call a device program. docs/devices.md describes each field. */

import { DeviceError } from "./errors.js";

/** @import { RawColumn } from "./columns.js" */
/** @import { Vocabulary } from "./vocabulary.js" */

const FORMAT_VERSION = 3;
const FIELDS = [
  ...["format_version", "population_name", "phase", "program_sha256", "batch_size", "epochs", "max_batches"],
  ...["min_example_count", "features", "class_names", "state_size", "draws_size", "broadcast", "upload"],
];
const FEATURE_FIELDS = ["name", "input", "dtype", "shape", "minimum", "maximum", "is_label"];
const VOCABULARY_FIELDS = [
  ...["takes", "shape", "lower", "strip_punctuation", "split", "ngrams"],
  ...["mask_token", "oov_buckets", "output", "idf_weights", "tokens"],
];

/**
 * @typedef {object} Feature
 * @property {string} name
 * @property {string} input Of `step`.
 * @property {"float32" | "int32"} dtype
 * @property {number[]} shape Of one example.
 * @property {number} minimum
 * @property {number} maximum
 * @property {boolean} is_label
 * @property {number | null} [ignored] The label that marks padding. It may lie outside the range.
 * @property {Vocabulary} [vocabulary] Makes the values above of what the app holds.
 * @property {RawColumn[]} [columns] The app then holds these, by their own names, and not the feature.
 */

/**
 * @typedef {object} Layout The tensors of a flat float32 vector.
 * @property {number} size
 * @property {{name: string, shape: number[], offset: number}[]} parts
 */

/**
 * @typedef {object} Manifest
 * @property {number} format_version
 * @property {string} population_name
 * @property {string} phase
 * @property {string} program_sha256
 * @property {number} batch_size
 * @property {number} epochs
 * @property {number | null} max_batches Over all the epochs.
 * @property {number} min_example_count
 * @property {Feature[]} features
 * @property {string[]} class_names
 * @property {number} state_size
 * @property {number} draws_size 0 if `step` has no such input.
 * @property {Layout} broadcast
 * @property {Layout} upload
 * @property {string} [upload_encoding] Left out, it is FLOAT32.
 */

/**
 * @param {Uint8Array} bytes
 * @returns {Manifest}
 */
export function readManifest(bytes) {
  try {
    const fields = JSON.parse(new TextDecoder().decode(bytes));
    if (fields.format_version > FORMAT_VERSION) {
      throw new DeviceError(
        `program.json has format version ${fields.format_version}, ` +
          `and this client reads up to ${FORMAT_VERSION}; upgrade it`,
      );
    }
    if ((fields.upload_encoding ?? "FLOAT32") !== "FLOAT32") {
      throw new DeviceError("program.json asks for an encoding that this client lacks; upgrade it");
    }
    requireFields(fields, FIELDS);
    for (const feature of fields.features) {
      requireFields(feature, FEATURE_FIELDS);
      if (feature.vocabulary) requireFields(feature.vocabulary, VOCABULARY_FIELDS);
    }
    for (const layout of [fields.broadcast, fields.upload]) requireFields(layout, ["size", "parts"]);
    return fields;
  } catch (cause) {
    if (cause instanceof DeviceError) throw cause;
    throw new DeviceError("program.json is damaged, or is not a device program's", { cause });
  }
}

/**
 * @param {object} fields
 * @param {string[]} names
 */
function requireFields(fields, names) {
  const missing = names.filter((name) => !(name in fields));
  if (missing.length) throw new TypeError(`missing: ${missing.join(", ")}`);
}
