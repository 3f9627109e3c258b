from torch_backprop.training.cli import main

main()
