"""What the adapters share: identity, matching, the guard, headers and refusals. No framework."""
