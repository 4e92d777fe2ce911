"""Code that runs in another process than its turn.

The turn stays where it is, with its journal. Its `NearEnd` makes the steps that the code asks for, and the code's
`FarEnd` looks like a `Turn`. They go in lockstep: the near end hands over one outcome, and the far end says what the
code did until all its tasks blocked. So such code replays, times out and parks as it would beside its turn.
"""
