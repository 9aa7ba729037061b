"""From logits to a token: primitives, and the policy that orders them."""
