import js from "@eslint/js";
import globals from "globals";

const MARKUP = "Text from the job must stay text: build nodes with element().";

export default [
  js.configs.recommended,
  {
    languageOptions: { ecmaVersion: 2023, sourceType: "module", globals: globals.browser },
    rules: {
      eqeqeq: "error",
      "max-len": ["error", 120],
      "no-shadow": "error",
      "no-var": "error",
      "prefer-const": "error",
      "no-restricted-properties": [
        "error",
        ...["innerHTML", "outerHTML", "insertAdjacentHTML", "write"].map((property) => ({ property, message: MARKUP })),
      ],
      "no-restricted-syntax": [
        "error",
        {
          selector: "ImportDefaultSpecifier, ImportNamespaceSpecifier, ImportExpression",
          message: "html.py joins the scripts by dropping their imports, so import only names, in braces.",
        },
      ],
    },
  },
];
