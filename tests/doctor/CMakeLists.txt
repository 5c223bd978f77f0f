quern_test(doctor test_support)
