"""What the HTML page is made of: its data, worked out here, and the markup, style and scripts that draw it.

The Python modules work out all that depends on telemetry, from the package `timeline`, and the scripts only draw it. So
no script names an attribute, a category of span or a kind of finding. Each script's first line says what it does.

`show/html.py` joins the scripts into one, starting from `main.js` and dropping the `import` lines. So their top-level
names must differ, and an import cannot rename. The page's content security policy allows that one script and one style
sheet, and no request. `tests/cli/lint-page` runs ESLint on them, and `make test-stack` drives the page in Chromium.
"""
