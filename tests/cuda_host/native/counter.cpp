// Counts the sectors and the bank conflicts of each warp's accesses. traffic.py gives the model.
//
// Fibers run one after another, so a warp's requests are pieced together at the end of a round,
// when every thread has run from one barrier or warp collective to its next.
#include <algorithm>
#include <cstdint>
#include <map>
#include <tuple>
#include <unordered_set>
#include <vector>

#include "runtime.h"

namespace {

constexpr size_t SECTOR_BYTES = 32, BANKS = 32, BANK_BYTES = 4, WIDEST_ACCESS = 16;

struct Touch {
  int lane;
  uintptr_t address;
  size_t size;
};

// One instruction's accesses to one argument, by one warp in one round.
struct Requests {
  std::vector<std::vector<Touch>> by_turn;
  size_t turns[WARP] = {};  // how often each lane has run it
};

using SiteKey = std::tuple<void*, long, bool>;  // the instruction, the argument, whether it writes

const Launch* counted;
std::map<std::pair<int, SiteKey>, Requests> pending;  // by warp
std::map<SiteKey, Site> totals;
std::unordered_set<uintptr_t> read_by_block;
std::vector<Site> results;

// The distinct units of `bytes` bytes that lanes `first : stop` touch.
std::vector<uintptr_t> units_of(const std::vector<Touch>& request, size_t bytes, int first,
                                int stop) {
  std::vector<uintptr_t> units;
  for (const auto& [lane, address, size] : request) {
    if (lane < first || lane >= stop) continue;
    for (uintptr_t unit = address / bytes; unit * bytes < address + size; unit++)
      units.push_back(unit);
  }
  std::sort(units.begin(), units.end());
  units.erase(std::unique(units.begin(), units.end()), units.end());
  return units;
}

void count_sectors(const std::vector<Touch>& request, Site& site) {
  site.requests++;
  for (uintptr_t sector : units_of(request, SECTOR_BYTES, 0, WARP)) {
    site.sectors++;
    site.moved += site.writes || read_by_block.insert(sector).second;
  }
}

// The banks serve a whole warp's words at once, half of its doubles, or a quarter of wider loads.
void count_conflicts(const std::vector<Touch>& request, Site& site) {
  int lanes = BANKS * BANK_BYTES / std::max(request[0].size, BANK_BYTES);
  for (int first = 0; first < WARP; first += lanes) {
    size_t words[BANKS] = {}, ways = 0;
    for (uintptr_t word : units_of(request, BANK_BYTES, first, first + lanes))
      ways = std::max(ways, ++words[word % BANKS]);
    site.requests += ways > 0;
    site.passes += ways;
    site.worst = std::max(site.worst, ways);
  }
}

long find_argument(const char* address, size_t size) {
  for (size_t i = 0; i < counted->buffer_count; i++)
    if (counted->buffers[i].span.holds(address, size)) return i;
  return SHARED;
}

}  // namespace

void begin_counting(const Launch& launch) {
  counted = launch.counted ? &launch : nullptr;
  pending.clear();
  totals.clear();
}

void begin_counting_block() {
  if (counted) read_by_block.clear();
}

// A struct that is copied whole goes in the widest pieces that divide it.
void count_access(const char* address, size_t size, bool writes, void* caller) {
  if (!counted) return;
  int lane = running->rank % WARP;
  Requests& own = pending[{running->rank / WARP, {caller, find_argument(address, size), writes}}];
  size_t piece = std::min(size & -size, WIDEST_ACCESS);
  for (size_t done = 0; done < size; done += piece) {
    if (own.turns[lane] == own.by_turn.size()) own.by_turn.emplace_back();
    own.by_turn[own.turns[lane]++].push_back({lane, uintptr_t(address + done), piece});
  }
}

void end_counting_round() {
  for (const auto& [key, requests] : pending) {
    Site& site = totals[key.second];
    std::tie(std::ignore, site.argument, site.writes) = key.second;
    for (const auto& request : requests.by_turn)
      (site.argument == SHARED ? count_conflicts : count_sectors)(request, site);
  }
  pending.clear();
}

void end_counting(Launch& launch, const char* load_bias) {
  results.clear();
  for (auto& [key, site] : totals) {
    site.offset = static_cast<char*>(std::get<void*>(key)) - 1 - load_bias;
    results.push_back(site);
  }
  launch.sites = results.data();
  launch.site_count = results.size();
  counted = nullptr;
}
