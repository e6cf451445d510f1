"""From files to conversations, optimizer steps and packed batches."""
