"""Everything about the values that verbs take, and nothing about how they reach another rank.

- Nested values: `containers` defines a container, and `pytree` walks them. `instances` and `registries` open users'
  classes.
- Memory: `blocks`, `memory`, `dtypes`, `aliasing`; and for torch `tensors`, `staging` and `graphs`.
- Reductions: `ops`, `arithmetic`, `integers`. Concatenation: `rows`, `repeats`. Comparison: `digests`, `equality`.
- `codec` serializes a value, with an adapter from `libraries` for each library's own types.
"""
