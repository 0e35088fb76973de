format_version: 2
library: /opt/rocm/lib/hipblaslt/library
architecture: gfx942
files:
  TensileLibrary_exact_gfx942.co:
    bytes: 4
    sha256: 5694d08a2e53ffcae0c3103e5ad6f6076abd960eb1f8a56577040bc1028f702b
  TensileLibrary_exact_gfx942.dat:
    bytes: 1333
    sha256: cd815a2baa18e637095702db1191319b2d5bc905288c25b726686097ef8322ac
  TensileLibrary_grid_gfx942.co:
    bytes: 4
    sha256: 5694d08a2e53ffcae0c3103e5ad6f6076abd960eb1f8a56577040bc1028f702b
  TensileLibrary_grid_gfx942.dat:
    bytes: 5180
    sha256: 77490ad73e7d41df91cf186ae4d85ee60019913b6a5404105a844c2208ef0c06
  TensileLibrary_lazy_gfx942.co:
    bytes: 4
    sha256: 5694d08a2e53ffcae0c3103e5ad6f6076abd960eb1f8a56577040bc1028f702b
  TensileLibrary_lazy_gfx942.dat:
    bytes: 713
    sha256: f9edb338a687fdeaeeb0324e907e247fe16a9f978f4b0702953e50ce8d9ea5a6
  TensileLibrary_other_gfx942.co:
    bytes: 4
    sha256: 5694d08a2e53ffcae0c3103e5ad6f6076abd960eb1f8a56577040bc1028f702b
  TensileLibrary_other_gfx942.dat:
    bytes: 653
    sha256: 9663384344f4213f58a33b1ed52f16288f5b5be493dd8044949c5bf2b25f2ac1
patched:
  TensileLibrary_grid_gfx942.dat:
    bytes: 4940
    sha256: 90f448ea66fad1083534f98e607221a62b2e42069f3ba11f6f0f1139c893dcf6
details: {}
