"""Reading hidden states: finding blocks, hooking them, and mapping tokens to turns."""
