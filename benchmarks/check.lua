-- Makes wrk count every answer that is not the app's, and spread its load over the given paths.
local threads, requests, turn = {}, {}, 0
local expected = string.rep("x", 1024)
wrong = 0

function setup(thread) table.insert(threads, thread) end

-- The arguments are a file of paths, the method, and further headers as names and values.
function init(args)
  local headers = { ["Host"] = wrk.headers["Host"], ["Accept"] = "*/*", ["User-Agent"] = "wrk", ["X-Api-Key"] = "k" }
  for place = 3, #args, 2 do headers[args[place]] = args[place + 1] end
  for path in io.lines(args[1]) do
    table.insert(requests, wrk.format(args[2], path, headers, args[2] == "POST" and expected or nil))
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
