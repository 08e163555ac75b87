-- Makes wrk count every answer that is not the app's, and spread its load over the given paths.
local threads, requests, turn = {}, {}, 0
local expected = string.rep("x", 1024)
wrong = 0

function setup(thread) table.insert(threads, thread) end

function init(args)
  for path in io.lines(args[1]) do
    table.insert(requests, wrk.format("GET", path, {
      ["Host"] = wrk.headers["Host"], ["Accept"] = "*/*", ["User-Agent"] = "wrk", ["X-Api-Key"] = "k",
    }))
  end
end

function request()
  turn = turn % #requests + 1
  return requests[turn]
end

function response(status, headers, body)
  if status ~= 200 or body ~= expected then wrong = wrong + 1 end
end

function done(summary)
  local e = summary.errors
  local faults = threads[1]:get("wrong") + e.connect + e.read + e.write + e.timeout
  print(string.format("answers %d wrong %d", summary.requests, faults))
end
