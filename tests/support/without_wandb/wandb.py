"""timm imports wandb wherever it finds it, which would cost each process of the tests half a second."""

raise ImportError("only the test of --wandb has it")
