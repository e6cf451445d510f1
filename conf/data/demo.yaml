# Invoices that vlmexp draws itself, with four questions each.
train: builtin:invoices
