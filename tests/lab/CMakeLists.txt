quern_fuzzer(presets fuzz/seeds quern_lab)
