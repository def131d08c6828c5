#include "closure.hpp"

namespace constrain {

using Step = Frame::Step;

namespace {

// One scan for each terminal. Only predictions are bundled: bundles of bundles could grow exponentially many.
std::vector<Scan> bundled(Chart& chart, std::vector<Scan> scans) {
  std::vector<Scan> fewer;
  std::ranges::sort(scans, {}, &Scan::terminal);
  for_each_run(scans, std::mem_fn(&Scan::terminal), [&](auto run) {
    // Taking a key changes its frame.
    if (run.size() == 1 || run[0].recording != Recording::No) {
      fewer.insert(fewer.end(), run.begin(), run.end());
      return;
    }
    std::vector<Id> frames;
    for (const Scan& each : run) frames.push_back(each.item.frame);
    sort_unique(frames);
    fewer.emplace_back(run[0]).item.frame =
        chart.frames.intern({Step::Bundle, chart.bundled_frames.intern(frames)});
  });
  return fewer;
}

}  // namespace

std::vector<IdPair> Histories::marks_and_offsets(Id history) const {
  std::vector<IdPair> marks;
  for (std::vector<Id> pending{history}; !pending.empty();) {
    const Id at = pending.back();
    pending.pop_back();
    if (at == 0) continue;
    if (nodes_[at].first == kNone) {
      marks.push_back({nodes_[at].second, nodes_[at].offset});
    } else {
      pending.insert(pending.end(), {nodes_[at].second, nodes_[at].first});
    }
  }
  return marks;
}

void Closure::reset() {
  accepted = kNone;
  scans.clear();
  events.clear();
  tasks_.clear();
  done_.clear();
  repeats_.clear();
  least_counts_.clear();
  waiters_.clear();
  finished_.clear();
}

void Closure::add_start() {
  push(0, chart_.start());
  run();
}

void Closure::add(Item item) {
  push(kNone, item);
  run();
}

void Closure::seal() {
  if (!waiters_.empty()) add_row();
  for (const Event& event : events) {
    if (!is_trigger(event.id)) continue;
    for (Scan& scan : scans) {
      if (!scan.is_begun) scan.pattern = chart_.yielding_to(event.id, scan.pattern);
    }
    std::erase_if(scans, [](const Scan& scan) { return scan.pattern == Arena::kNothing; });
  }
}

void Closure::add_row() {
  const Id prediction = reuses_expansions_ ? add_prediction() : kNone;
  const Id row = chart_.add_row(waiters_, prediction);
  if (histories_ && row == chart_.shape_of_row.size()) add_shape();
  const auto resolve = [&](Item& item) { item.origin = item.origin == Chart::kThisRow ? row : item.origin; };
  for (Scan& each : scans) resolve(each.item);
  for (Event& each : events) resolve(each.item);
}

void Closure::add_shape() {
  for (Waiter& waiter : waiters_) waiter.item = {waiter.item.frame, chart_.shape_of(waiter.item.origin)};
  sort_unique(waiters_);
  words_.clear();
  for (const auto& [rule, item] : waiters_) words_.insert(words_.end(), {rule, item.frame, item.origin});
  chart_.shape_of_row.push_back(chart_.shapes.intern(words_));
}

Id Closure::prediction_of(Ids rules) {
  const Id id = chart_.predicted_rules.intern(rules);
  if (!memo_slot(chart_.predictions, id, {})) {
    Closure fresh(chart_, nullptr, false);
    for (Id rule : rules) fresh.predict(rule);
    fresh.run();
    fresh.scans = bundled(chart_, std::move(fresh.scans));
    chart_.predictions[id] = std::move(fresh).to_expansion();
  }
  return id;
}

const Expansion& Closure::expansion_of(Id bundle) {
  if (!memo_slot(chart_.bundles, bundle, {})) {
    Closure fresh(chart_);
    for (Id frame : chart_.bundled_frames[bundle]) fresh.add({frame, Chart::kOuterRow});
    chart_.bundles[bundle] = std::move(fresh).to_expansion();
  }
  return *chart_.bundles[bundle];
}

Expansion Closure::to_expansion() && {
  Expansion expansion{std::move(scans), std::move(events), std::move(waiters_), {}};
  sort_unique(expansion.waiters);
  for (const auto [rule, history] : finished_) expansion.finished.push_back(rule);
  chart_.expansion_bytes += sizeof(Expansion) + sizeof(Scan) * expansion.scans.size() +
                            sizeof(Waiter) * (expansion.waiters.size() + expansion.events.size());
  return expansion;
}

Id Closure::add_prediction() {
  // Order must not keep equal rows apart.
  sort_unique(waiters_);
  words_.clear();
  for (const Waiter& waiter : waiters_) words_.push_back(waiter.rule);
  sort_unique(words_);
  const Id id = prediction_of(words_);
  const Expansion& prediction = *chart_.predictions[id];
  scans.insert(scans.end(), prediction.scans.begin(), prediction.scans.end());
  events.insert(events.end(), prediction.events.begin(), prediction.events.end());
  return id;
}

void Closure::resume_bundle(Id bundle, Id origin) {
  const Expansion& expansion = expansion_of(bundle);
  const auto append = [&](const auto& waiting, auto& results) {
    for (const auto& each : waiting) results.emplace_back(each).item.origin = origin;
  };
  append(expansion.scans, scans);
  append(expansion.events, events);
  append(expansion.waiters, waiters_);
  for (Id rule : expansion.finished) push(kNone, {0, origin}, {Step::Return, rule});
}

// Depth first, from a stack: whatever is pushed last has the highest priority.
void Closure::run() {
  while (!tasks_.empty()) {
    const auto [part, item] = tasks_.back();
    tasks_.pop_back();
    if (!done_.insert({part, item.frame, chart_.shape_of(item.origin)}).second) continue;
    chart_.arena.poll();
    if (done_.size() > chart_.arena.limits.ambiguity)
      throw LimitExceeded("ambiguity", "the partial parses at one byte");
    if (part == kNone) {
      resume(item);
    } else if (chart_.grammar.parts[part].is_rule && chart_.frames[item.frame].step != Step::Return) {
      call(part, item);
    } else {
      enter(part, item);
    }
  }
}

void Closure::push(Id part, Item item, const Frame& frame) {
  item.frame = chart_.frames.intern(frame);
  push(part, item);
}

void Closure::call(Id rule, Item item) {
  waiters_.push_back({rule, item});
  if (reuses_expansions_) {
    if (std::ranges::count(chart_.predictions[prediction_of({&rule, 1})]->finished, rule)) push(kNone, item);
    return;
  }
  for (const auto [finished_rule, history] : finished_) {
    if (finished_rule == rule) resume_waiter(waiters_.back(), history);
  }
  predict(rule);
}

void Closure::enter(Id part_id, Item item) {
  const Part& part = chart_.grammar.parts[part_id];
  switch (part.kind) {
    case Part::Kind::Terminal:
      scan(part.detail, Recording::No, item);
      break;
    case Part::Kind::Event:
      if (!(part.detail & kSpecialToken)) {
        if (histories_ && !is_trigger(part.detail))
          item.history = histories_->passing(item.history, part.detail);
        push(kNone, item);
      }
      events.push_back({part.detail, item});
      break;
    case Part::Kind::Sequence:
      continue_sequence(part_id, 0, item);
      break;
    case Part::Kind::Choice:
      for (auto child = part.children.rbegin(); child != part.children.rend(); ++child) {
        if (chart_.grammar.is_productive(*child)) push(*child, item);
      }
      break;
    case Part::Kind::Repeat:
      continue_repeat(part_id, 0, item);
      break;
    case Part::Kind::Members: {
      const Id progress = chart_.progresses.intern(chart_.grammar.member_starts[part.detail]);
      continue_members({Step::BetweenMembers, part_id, item.frame, progress}, item);
      break;
    }
  }
}

void Closure::scan(Id pattern, Recording recording, Item item) {
  if (pattern != Arena::kEpsilon) scans.push_back({pattern, recording, item});
  if (chart_.arena.nullable(pattern)) push(kNone, item);
}

void Closure::resume(Item item) {
  const Frame frame = chart_.frames[item.frame];
  const Item after{frame.next, item.origin, item.history};
  switch (frame.step) {
    case Step::Return:
      return complete(frame.part, item);
    case Step::InSequence:
      return continue_sequence(frame.part, frame.state, after);
    case Step::InRepeat:
      return continue_repeat(frame.part, frame.state, after);
    case Step::Bundle:
      return resume_bundle(frame.part, item.origin);
    default:
      return continue_members(frame, after);
  }
}

void Closure::complete(Id rule, Item item) {
  if (item.origin == Chart::kOuterRow) {
    finished_.push_back({rule, item.history});
  } else if (rule == kNone) {
    accepted = item.history;
  } else if (item.origin == Chart::kThisRow) {
    finished_.push_back({rule, item.history});
    for (auto waiter = waiters_.rbegin(); waiter != waiters_.rend(); ++waiter) {
      if (waiter->rule == rule) resume_waiter(*waiter, item.history);
    }
  } else {
    chart_.for_each_waiter(item.origin, rule, [&](Waiter waiter) { resume_waiter(waiter, item.history); });
  }
}

void Closure::resume_waiter(Waiter waiter, Id inner_history) {
  if (histories_) waiter.item.history = histories_->join(waiter.item.history, inner_history);
  push(kNone, waiter.item);
}

void Closure::continue_sequence(Id part, uint32_t index, Item after) {
  const std::vector<Id>& children = chart_.grammar.parts[part].children;
  if (index + 1 < children.size()) {
    push(children[index], after, {Step::InSequence, part, after.frame, index + 1});
  } else {
    push(children.empty() ? kNone : children[index], after);
  }
}

// Past the lower bound, a smaller count can do all that a larger one can. A body that may be empty would
// otherwise run through every count at once.
bool Closure::is_new_least_count(Id part, uint32_t count, Item after) {
  uint32_t& least = memo_slot(least_counts_, repeats_.intern({part, after.frame, after.origin}), kUnbounded);
  if (count >= least) return false;
  least = count;
  return true;
}

void Closure::continue_repeat(Id part_id, uint32_t count, Item after) {
  const Part& part = chart_.grammar.parts[part_id];
  const Id body = part.children[0];
  if (count >= part.low) {
    if (part.high != kUnbounded && !is_new_least_count(part_id, count, after)) return;
    push(kNone, after);
  }
  if (count == part.high || !chart_.grammar.is_productive(body)) return;
  if (count + 1 == part.high) return push(body, after);
  // Past the lower bound, an unbounded count no longer matters; dropping it lets frames repeat.
  const uint32_t next_count = part.high == kUnbounded ? std::min(count + 1, part.low) : count + 1;
  push(body, after, {Step::InRepeat, part_id, after.frame, next_count});
}

void Closure::scan_keys(Frame after_key, Item after) {
  const Members& list = chart_.members_of(after_key);
  const auto scan_key = [&](Id member, Id key, Recording recording) {
    after_key.member = member;
    scan(key, recording, {chart_.frames.intern(after_key), after.origin, after.history});
  };
  const auto scan_member = [&](Id member, Id key) {
    if (list.is_named(member)) {
      scan_key(member, key, Recording::No);
    } else {
      Arena& arena = chart_.arena;
      const bool is_last = !arena.is_open_ended(list.members[member].key) && !arena.has_several_texts(key);
      scan_key(member, key, is_last ? Recording::LastKey : Recording::Key);
    }
    return true;
  };
  const Ids progress = chart_.progresses[after_key.state];
  const Id named_keys = list.union_of_next_keys(chart_.arena, progress);
  if (named_keys != kNone) scan_key(kNone, named_keys, Recording::NamedKey);
  list.for_each_next(chart_.arena, progress, scan_member, named_keys != kNone);
}

void Closure::continue_members(Frame frame, Item after) {
  const Members& list = chart_.members_of(frame);
  const Ids progress = chart_.progresses[frame.state];
  const auto at = [&](Step step, Id state) { return Frame{step, frame.part, frame.next, state}; };
  if (frame.step == Step::BetweenMembers) {
    if (list.can_close(progress)) push(kNone, after);
    list.for_each_next(chart_.arena, progress, [&](Id, Id) {
      push(list.is_empty(progress) ? kNone : list.separator, after, at(Step::BeforeOpener, frame.state));
      return false;
    });
  } else if (frame.step == Step::BeforeOpener) {
    push(list.opener, after, at(Step::BeforeKey, frame.state));
  } else if (frame.step == Step::BeforeKey) {
    scan_keys(at(Step::AfterKey, frame.state), after);
  } else {
    const Id next = chart_.progresses.intern(list.after(progress, frame.member));
    push(list.members[frame.member].value, after, at(Step::BetweenMembers, next));
  }
}

}  // namespace constrain
