method: nf4
