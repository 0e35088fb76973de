format_version: 1
library: /opt/rocm/lib/hipblaslt/library
resolved: /opt/rocm/lib/hipblaslt/library
patched:
- TensileLibrary_exact_gfx942.dat
- TensileLibrary_grid_gfx942.dat
details:
  workspace: 33554432
  entries:
  - selector: selector 0
    problem_type: NN fp16 plain
    gpu: gfx942 304cu
    deployed: true
    reason: null
    shard: TensileLibrary_grid_gfx942
    exact_entries: 31
    kernels: 5
    network_rows: 3
    measured_sizes: 31
    measured_speedup: 1.5421151091813237
    held_out_sizes: 0
    held_out_efficiency: null
    stock_efficiency: null
    notes:
    - 16% of the network's picks are kernels that its shard cannot launch, so it does without them; train
      with `library` to avoid that
    - at 1 measured sizes the best kernel needs more than `workspace`, 32 MiB, or is not one that the
      library can be made to launch; the next best is used
    - no held-out size has a timing of the stock pick, so the network is unproven
files:
  TensileLibrary_exact_gfx942.co:
    bytes: 4
    modified: 1798521735230936015
  TensileLibrary_exact_gfx942.dat:
    bytes: 1333
    modified: 1798521735230869390
    sha256: cd815a2baa18e637095702db1191319b2d5bc905288c25b726686097ef8322ac
  TensileLibrary_grid_gfx942.co:
    bytes: 4
    modified: 1798521735231098309
  TensileLibrary_grid_gfx942.dat:
    bytes: 5180
    modified: 1798521735231039368
    sha256: 77490ad73e7d41df91cf186ae4d85ee60019913b6a5404105a844c2208ef0c06
  TensileLibrary_lazy_gfx942.co:
    bytes: 4
    modified: 1798521735231361732
  TensileLibrary_lazy_gfx942.dat:
    bytes: 713
    modified: 1798521735231309695
    sha256: f9edb338a687fdeaeeb0324e907e247fe16a9f978f4b0702953e50ce8d9ea5a6
  TensileLibrary_other_gfx942.co:
    bytes: 4
    modified: 1798521735231213915
  TensileLibrary_other_gfx942.dat:
    bytes: 653
    modified: 1798521735231157670
