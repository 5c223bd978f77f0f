#include "app/sampler_order.h"

#include <algorithm>
#include <array>
#include <string>
#include <vector>

#include "app/values.h"
#include "base/ascii.h"
#include "base/fail.h"

namespace quern {
namespace {

struct KnownSampler {
    char letter;
    std::string_view names;
    /// Null for one that Quern lacks. Its place does not matter, since the flags that would turn it on are refused.
    bool Samplers::*runs = nullptr;
};

/// In Quern's order.
constexpr auto known_samplers = std::to_array<KnownSampler>({
    {'e', "penalties", &Samplers::penalties},
    {'k', "top_k", &Samplers::top_k},
    {'p', "top_p, nucleus", &Samplers::top_p},
    {'m', "min_p", &Samplers::min_p},
    {'t', "temperature, temp", &Samplers::temperature},
    {'d', "dry"},
    {'s', "top_n_sigma"},
    {'y', "typ_p, typ, typical, typical_p"},
    {'x', "xtc"},
    {'a', "adaptive_p"},
});

/// top_k, top-k and topk are one name.
std::string sampler_key(std::string_view name) {
    std::string key = ascii_upper(name);
    std::erase_if(key, [](char letter) { return letter == '_' || letter == '-'; });
    return key;
}

/// Top-k looks only at ranks, which neither min-p nor the temperature changes. Any other two affect each other.
bool may_follow(const KnownSampler* earlier, const KnownSampler* later) {
    return earlier < later || (later->letter == 'k' && (earlier->letter == 'm' || earlier->letter == 't'));
}

Samplers samplers_in(std::vector<const KnownSampler*> order) {
    std::erase_if(order, [](const KnownSampler* sampler) { return sampler->runs == nullptr; });
    Samplers samplers{false, false, false, false, false};
    for (size_t later = 0; later < order.size(); ++later) {
        for (size_t earlier = 0; earlier < later; ++earlier) {
            if (may_follow(order[earlier], order[later])) continue;
            fail("{} before {} would change the results; Quern's order is penalties;top_k;top_p;min_p;temperature",
                 split_list(order[earlier]->names).front(), split_list(order[later]->names).front());
        }
        samplers.*order[later]->runs = true;
    }
    return samplers;
}

}  // namespace

Samplers parse_sampler_names(std::string_view text) {
    std::vector<const KnownSampler*> order;
    for (const std::string_view name : split_list(text, ';')) {
        const auto found = std::ranges::find_if(known_samplers, [&](const KnownSampler& sampler) {
            return std::ranges::count(split_list(sampler.names), sampler_key(name), sampler_key) > 0;
        });
        if (found == known_samplers.end()) fail("there is no sampler '{}'; semicolons go between the names", name);
        order.push_back(&*found);
    }
    return samplers_in(order);
}

Samplers parse_sampler_letters(std::string_view text) {
    std::vector<const KnownSampler*> order;
    for (const char letter : text) {
        const auto found = std::ranges::find(known_samplers, letter, &KnownSampler::letter);
        if (found == known_samplers.end()) fail("expected letters from ekpmt and dsyxa, not '{}'", text);
        order.push_back(&*found);
    }
    return samplers_in(order);
}

}  // namespace quern
