/** program.json: all that an app must know to call a device program. runtime/device/README.md describes each field. */

import { DeviceError } from "./errors.js";

/** @import { RawColumn } from "./columns.js" */
/** @import { Vocabulary } from "./vocabulary.js" */

export const MASKED = "MASKED_INT32";

const FORMAT_VERSION = 3;
const PREDICTION_VERSION = 1;
const FIELDS = [
  ...["format_version", "population_name", "phase", "program_sha256", "batch_size", "epochs", "max_batches"],
  ...["min_example_count", "features", "class_names", "state_size", "draws_size", "broadcast", "upload"],
];
const FEATURE_FIELDS = ["name", "input", "dtype", "shape", "minimum", "maximum", "is_label"];
const OUTPUT_FIELDS = ["name", "tensor", "shape", "class_names", "gives"];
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
 * @typedef {object} Output
 * @property {string} name
 * @property {string} tensor Of `predict`.
 * @property {number[]} shape Of one example.
 * @property {string[]} class_names
 * @property {"logits" | "probabilities" | "logit" | "probability" | "values"} gives
 */

/**
 * @typedef {object} PredictionManifest
 * @property {string} population_name
 * @property {string} program_sha256
 * @property {number} weights_size
 * @property {Feature[]} features
 * @property {Output[]} outputs
 */

/**
 * @param {Uint8Array} bytes
 * @returns {Manifest}
 */
export function readManifest(bytes) {
  return readVersioned(bytes, "program.json", "a device program's", FORMAT_VERSION, (fields) => {
    if (!["FLOAT32", MASKED].includes(fields.upload_encoding ?? "FLOAT32")) {
      throw new DeviceError("program.json asks for an encoding that this client lacks; upgrade it");
    }
    requireFields(fields, FIELDS);
    requireFeatures(fields.features);
    for (const layout of [fields.broadcast, fields.upload]) requireFields(layout, ["size", "parts"]);
  });
}

/**
 * @param {Uint8Array} bytes
 * @returns {PredictionManifest}
 */
export function readPredictionManifest(bytes) {
  return readVersioned(bytes, "program.json", "a prediction program's", PREDICTION_VERSION, (fields) => {
    requireFields(fields, ["program_sha256", "weights_size", "features", "outputs"]);
    requireFeatures(fields.features);
    for (const output of fields.outputs) requireFields(output, OUTPUT_FIELDS);
    if (!fields.outputs.length) throw new TypeError("no outputs");
  });
}

/**
 * @param {Uint8Array} bytes A JSON object with a format_version.
 * @param {string} name
 * @param {string} kind
 * @param {number} newest
 * @param {(fields: any) => void} check Throws if the fields are unsound.
 */
export function readVersioned(bytes, name, kind, newest, check) {
  try {
    const fields = JSON.parse(new TextDecoder().decode(bytes));
    if (!Number.isInteger(fields.format_version)) throw new TypeError("missing: format_version");
    if (fields.format_version > newest) {
      throw new DeviceError(
        `${name} has format version ${fields.format_version}, and this client reads up to ${newest}; upgrade it`,
      );
    }
    check(fields);
    return fields;
  } catch (cause) {
    if (cause instanceof DeviceError) throw cause;
    throw new DeviceError(`${name} is damaged, or is not ${kind}`, { cause });
  }
}

/** @param {Feature[]} features */
function requireFeatures(features) {
  for (const feature of features) {
    requireFields(feature, FEATURE_FIELDS);
    if (feature.vocabulary) requireFields(feature.vocabulary, VOCABULARY_FIELDS);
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
