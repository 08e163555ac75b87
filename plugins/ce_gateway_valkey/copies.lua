-- Copies every entry out or in, a page at a time. commit.lua has the layout.
--   before           hash: while a snapshot is read, what each key held before it first changed
--   incoming:TOKEN:  the spaces, orders and due times that will replace the present ones
-- A row is the sizes of its key and value, its keep_until or -1, the key and the value.
local prefix, step, token = unpack(ARGV, 1, 3)
local before, meta = prefix .. 'before', prefix .. 'meta'
local incoming = prefix .. 'incoming:' .. token .. ':'
local ROW, PAGE, SNAPSHOT_SECONDS = '>I4I4i8', 1000, 30

-- `held` starts with a byte that says whether it lapses.
local function row(key, held, keep_until)
  return struct.pack(ROW, #key, #held - 1, tonumber(keep_until) or -1) .. key .. held:sub(2)
end

-- Every write moves its writer's mark.
local function revision()
  local marks = redis.call('HGETALL', prefix .. 'space:_writer')
  table.sort(marks)
  return redis.sha1hex(table.concat(marks, ' '))
end

local steps = {revision = revision}

function steps.begin_snapshot()
  local is_free = redis.call('HSETNX', before, 'token', token) == 1
  return is_free and redis.call('EXPIRE', before, SNAPSHOT_SECONDS)
end

local function renew_snapshot()
  local is_ours = redis.call('HGET', before, 'token') == token
  return is_ours and redis.call('EXPIRE', before, SNAPSHOT_SECONDS)
end

function steps.unchanged(space, cursor)
  if not renew_snapshot() then
    return false
  end
  local found, rows = redis.call('HSCAN', prefix .. 'space:' .. space, cursor, 'COUNT', PAGE), {}
  for i = 1, #found[2], 2 do
    local key, held = space .. '/' .. found[2][i], found[2][i + 1]
    if redis.call('HEXISTS', before, key) == 0 then
      local keep_until = held:sub(1, 1) == '~' and redis.call('ZSCORE', prefix .. 'due', key)
      rows[#rows + 1] = row(key, held, keep_until or '')
    end
  end
  return {found[1], table.concat(rows)}
end

function steps.changed(cursor)
  if not renew_snapshot() then
    return false
  end
  local found, rows = redis.call('HSCAN', before, cursor, 'COUNT', PAGE), {}
  for i = 1, #found[2], 2 do
    local keep_until, held = string.match(found[2][i + 1], '^(%S*) (.+)$')
    if held then
      rows[#rows + 1] = row(found[2][i], held, keep_until)
    end
  end
  return {found[1], table.concat(rows)}
end

function steps.end_snapshot()
  return renew_snapshot() and redis.call('UNLINK', before)
end

function steps.load(rows)
  local at = 1
  while at <= #rows do
    local key_size, value_size, keep_until, start = struct.unpack(ROW, rows, at)
    local key = rows:sub(start, start + key_size - 1)
    local space, name = string.match(key, '^([^/]*)/?(.*)$')
    at = start + key_size + value_size
    local held = (keep_until < 0 and '=' or '~') .. rows:sub(start + key_size, at - 1)
    redis.call('HSET', incoming .. 'space:' .. space, name, held)
    if keep_until >= 0 then
      redis.call('ZADD', incoming .. 'due', string.format('%d', keep_until), key)
    end
    if space:sub(1, 7) == 'sorted_' then
      redis.call('ZADD', incoming .. 'order:' .. space, 0, name)
    end
  end
  return true
end

-- KEYS are the present ones, and then the incoming. The new id stops any replica that still runs.
function steps.swap(expected_revision, expected_count)
  local count = 0
  for _, key in ipairs(KEYS) do
    if key:sub(1, #incoming + 6) == incoming .. 'space:' then
      count = count + redis.call('HLEN', key)
    end
  end
  if count ~= tonumber(expected_count) or revision() ~= expected_revision then
    return false
  end
  redis.call('HSET', meta, 'id', token, 'head', '0-0')
  redis.call('UNLINK', prefix .. 'log', prefix .. 'due', before)
  for _, key in ipairs(KEYS) do
    if key:sub(1, #incoming) == incoming then
      redis.call('RENAME', key, prefix .. key:sub(#incoming + 1))
    else
      redis.call('UNLINK', key)
    end
  end
  return true
end

return steps[step](unpack(ARGV, 4))
