/** Runs a released model on one example. */

import { LoadedPrograms } from "./loaded.js";
import { readPredictionManifest } from "./manifest.js";
import { readRow } from "./rows.js";

/** @import { Example } from "./examples.js" */
/** @import { LiteRt } from "./litert.js" */
/** @import { Output } from "./manifest.js" */
/** @import { Model, OutputPrediction, Prediction } from "./models.js" */

export class Predictor {
  #programs;
  /** @type {{address: string, values: Float32Array}} */
  #weights = { address: "", values: new Float32Array() };

  /** @param {() => Promise<LiteRt>} liteRt */
  constructor(liteRt) {
    this.#programs = new LoadedPrograms(liteRt, readPredictionManifest);
  }

  /** @param {Model} model */
  async load({ addresses, manifest, program, weights }) {
    if (this.#weights.address !== addresses.weights) {
      this.#weights = { address: addresses.weights, values: new Float32Array(await weights.arrayBuffer()) };
    }
    return this.#programs.get("prediction", { address: addresses.manifest, manifest, program });
  }

  /**
   * @param {Model} model
   * @param {Example} example
   * @returns {Promise<Prediction>}
   */
  async predict(model, example) {
    const { manifest, program } = await this.load(model);
    const features = readRow(manifest, example).map(({ feature, values }) => [feature.input, values]);
    const inputs = { ...Object.fromEntries(features), weights: this.#weights.values };
    const made = await program.callChecked("predict", inputs);
    const outputs = manifest.outputs.map((each) => interpreted(each, Float32Array.from(made[each.tensor])));
    return {
      ...outputs[0],
      round: model.round,
      outputs: Object.fromEntries(manifest.outputs.map(({ name }, place) => [name, outputs[place]])),
    };
  }
}

/**
 * @param {Output} output
 * @param {Float32Array} values
 * @returns {OutputPrediction}
 */
function interpreted({ gives, shape, class_names: names }, values) {
  const rows = probabilityRows(gives, Array.from(values), shape.at(-1) ?? 1);
  const classIndices = rows?.map((row) => row.reduce((best, p, at) => (p > row[best] ? at : best), 0));
  const classIndex = classIndices?.length === 1 ? classIndices[0] : null;
  return {
    values,
    probabilities: rows && Float32Array.from(rows.flat()),
    classIndex,
    className: classIndex !== null && names.length === rows?.[0].length ? names[classIndex] : null,
    classIndices: classIndices ?? null,
    classNames: names,
  };
}

/**
 * One for each position, as in a sequence. Null for an output with no classes.
 * @param {Output["gives"]} gives
 * @param {number[]} values
 * @param {number} width
 */
function probabilityRows(gives, values, width) {
  if (gives === "logit") return values.map((logit) => softmax([0, logit]));
  if (gives === "probability") return values.map((p) => [1 - p, p]);
  if (gives !== "logits" && gives !== "probabilities") return null;
  const rows = Array.from({ length: values.length / width }, (_, n) =>
    values.slice(n * width, (n + 1) * width),
  );
  return gives === "logits" ? rows.map(softmax) : rows;
}

/** @param {number[]} logits */
function softmax(logits) {
  const largest = logits.reduce((one, other) => Math.max(one, other));
  const powers = logits.map((logit) => Math.exp(logit - largest));
  const sum = powers.reduce((one, other) => one + other);
  return powers.map((power) => power / sum);
}
