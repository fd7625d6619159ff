"""What the store holds of runs: keys, summaries, starts, state, mailboxes, inboxes and admission."""
