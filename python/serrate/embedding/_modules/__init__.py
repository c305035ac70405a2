"""The table-batched embedding modules. `serrate.embedding` exports what is public."""
