method: fp4
