import js from "@eslint/js";

export default [
  { ignores: [".venv", "build", "out", "runs", "plans/*/app/dist", "task_builder/browser/dist"] },
  js.configs.recommended,
  // tsc reports undefined names, and knows the browser's.
  { rules: { "no-undef": "off", eqeqeq: "error", "prefer-const": "error" } },
];
