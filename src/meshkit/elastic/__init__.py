"""`steps()`: a training loop that survives the loss of ranks, and takes in new ones.

- The loop: `iterator` and `step` are what the script holds. `progress` has the rules, without I/O, and `step_loop`
  carries them out.
- Undoing a try that did not commit: `rollback`, with `snapshot`, `copies` and `pending_gradients`.
- Sending the state to a rank that lacks it: `transfer`, with `refilling`, `torch_state`, `module_attributes` and
  `generators`.
- Checking that the ranks' states stay equal: `drift`.
"""
