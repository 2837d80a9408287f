shoal_layer(SOURCES domains.cpp schedule.cpp USES shoal_base)

# The proof is run by the tests, so it stays out of libshoal.
add_library(shoal_verifier STATIC EXCLUDE_FROM_ALL verifier/data.cpp verifier/form.cpp
            verifier/order.cpp verifier/partials.cpp verifier/verify.cpp)
target_link_libraries(shoal_verifier PUBLIC shoal_schedule)
