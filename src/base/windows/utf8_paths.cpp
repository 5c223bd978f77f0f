// GCC 12's std::filesystem::path widens its text with mbrtowc but narrows it as UTF-8, and msvcrt has no UTF-8 locale.
// The linker puts this in mbrtowc's place.

#include <bit>
#include <cstdint>
#include <cstring>
#include <cwchar>

// NOLINTNEXTLINE(bugprone-reserved-identifier): the linker's name for it
extern "C" size_t __wrap_mbrtowc(wchar_t* result, const char* bytes, size_t count, mbstate_t* state) {
    const auto at = [&](int index) { return static_cast<uint8_t>(bytes[index]); };
    // Of four bytes, three give the high surrogate, and the state carries the start of the low one.
    uint32_t code = 0;
    std::memcpy(&code, state, sizeof code);
    const int length = code != 0 || at(0) < 0x80 ? 1 : std::countl_one(at(0));
    const int taken = length == 4 ? 3 : length;
    if (length > 4 || static_cast<size_t>(length) > count) return static_cast<size_t>(-1);
    code = code != 0 ? code | (at(0) & 0x3f) : length == 1 ? at(0) : at(0) & 0x7f >> length;
    for (int i = 1; i < taken; ++i) code = code << 6 | (at(i) & 0x3f);
    const uint32_t low = length == 4 ? 0xdc00 | (code & 0xf) << 6 : 0;
    std::memcpy(state, &low, sizeof low);
    *result = static_cast<wchar_t>(length == 4 ? 0xd7c0 + (code >> 4) : code);
    return code == 0 ? 0 : taken;
}
