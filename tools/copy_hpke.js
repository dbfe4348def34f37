/** Run by `npm pack`: copies HPKE's modules into the package, so that they load with no import map. */

import fs from "node:fs";
import path from "node:path";

const root = path.join(import.meta.dirname, "..");
const copy = path.join(root, "task_builder/browser/dist/hpke");

fs.rmSync(copy, { recursive: true, force: true });
for (const name of ["core", "common"]) {
  const source = path.join(root, "node_modules/@hpke", name);
  for (const file of fs.readdirSync(source, { recursive: true })) {
    if (!/^(LICENSE|esm.*\.js)$/.test(file)) continue;
    const target = path.join(copy, name, file);
    const common = path.relative(path.dirname(target), path.join(copy, "common/esm/mod.js"));
    const text = fs.readFileSync(path.join(source, file), "utf8");
    fs.mkdirSync(path.dirname(target), { recursive: true });
    fs.writeFileSync(target, text.replaceAll('"@hpke/common"', `"${common.replaceAll(path.sep, "/")}"`));
  }
}
