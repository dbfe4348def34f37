// Turns an app's sentences into the model's inputs. It needs the npm package @huggingface/tokenizers.
// The app ships tokenizer.json, which make_inputs.py writes. Its vocabulary is the public encoder's.
import { Tokenizer } from "@huggingface/tokenizers";

/** Gives joinTask's `examples`, less the labels. `settings` is the parsed tokenizer.json. */
export function tokenize(settings, sentences) {
  const tokenizer = new Tokenizer(settings, {});
  const length = settings.truncation.max_length;
  const input_ids = new Int32Array(sentences.length * length).fill(settings.padding.pad_id);
  const attention_mask = new Int32Array(input_ids.length);
  sentences.forEach((sentence, row) => {
    const { ids } = tokenizer.encode(sentence);
    // A sentence that is cut keeps the token that ends it.
    const kept = [...ids.slice(0, -1).slice(0, length - 1), ids.at(-1)];
    input_ids.set(kept, row * length);
    attention_mask.fill(1, row * length, row * length + kept.length);
  });
  return { input_ids, attention_mask };
}
