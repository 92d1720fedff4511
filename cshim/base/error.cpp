#include "base/error.h"

#include <algorithm>
#include <cerrno>
#include <new>
#include <system_error>

namespace ddpffi {
namespace {

std::string message_of(const ErrorFields& fields) {
  if (fields.global_ranks.empty()) return fields.text.str();
  return Text(fields.text, " (in the whole job: ", name_ranks(fields.global_ranks), ')').str();
}

}  // namespace

Error::Error(ErrorFields fields) : std::runtime_error(message_of(fields)) {
  std::ranges::sort(fields.ranks);
  fields_ = std::make_shared<const ErrorFields>(std::move(fields));
}

Error Error::during(std::string_view operation) const {
  ErrorFields changed = fields();
  if (changed.operation.empty()) changed.operation = operation;
  return Error(std::move(changed));
}

Error Error::as_bystander(bool is_bystander) const {
  ErrorFields changed = fields();
  changed.is_bystander = is_bystander;
  return Error(std::move(changed));
}

Error Error::renumbered(const Ranks& numbers) const {
  ErrorFields changed = fields();
  changed.ranks = renumber(changed.ranks, numbers);
  for (Text::Mention& mention : changed.text.mentions) mention.rank = numbers.at(mention.rank);
  return Error(std::move(changed));
}

Error system_error(int error_number, Text text) {
  return Error({.code = DDP_ERROR_SYSTEM, .text = std::move(text), .error_number = error_number});
}

std::string describe_errno(int error_number) {
  return std::generic_category().message(error_number);
}

void fail_errno(const std::string& action) {
  const int error_number = errno;
  throw system_error(error_number, {"cannot ", action, ": ", describe_errno(error_number)});
}

Error current_error() {
  try {
    throw;
  } catch (const Error& error) {
    return error;
  } catch (const std::bad_alloc&) {
    return system_error(ENOMEM, "out of memory");
  } catch (const std::system_error& error) {
    return system_error(error.code().value(), error.what());
  } catch (const std::exception& error) {
    const std::string text = error.what();
    return {DDP_ERROR_INTERNAL, text.substr(0, text.find("\nException raised from"))};
  } catch (...) {
    return {DDP_ERROR_INTERNAL, "an exception of unknown type"};
  }
}

}  // namespace ddpffi
